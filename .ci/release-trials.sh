# shellcheck shell=bash
# shellcheck disable=SC2154 # common.sh and scripts/release set them
# What release.sh does with the files in build/release/dist.

# as_user COMMAND...: with a PATH that has only what the trials, kvattn-ggml and wine call.
as_user() { PATH=$home/tools "$@"; }

make_home() {
  local tool
  temporary=$(mktemp -d)
  trap 'rm -rf "$temporary"' EXIT
  home="$temporary/a user"
  mkdir -p "$home/tools"
  for tool in basename cp dirname env grep mkdir mv qemu-aarch64 readlink rm wine; do
    ln -s "$(type -P "$tool")" "$home/tools"
  done
  cp "$dist"/* "$home"
  cd "$home" || exit
}

# try_llama LAUNCHER: conda-forge's llama.cpp on SmolLM2.
try_llama() {
  as_user expect 'took over flash attention.*Paris' "$1" \
    "$root/build/programs/llama/bin/llama-completion" --model "$home/model.gguf" -no-cnv -fa on \
    -ctk q8_0 -ctv q8_0 --temp 0 --threads 2 -n 8 --prompt 'The capital of France is' </dev/null
}

# try_wheel PYTHON-VERSION: pip chooses the wheel.
try_wheel() {
  local environment="$home/python $1"
  use_python "$1"
  "$python" -m venv "$environment"
  local install=("$environment/bin/pip" install --quiet --disable-pip-version-check --only-binary :all:)
  as_user "${install[@]}" --no-compile numpy
  as_user "${install[@]}" --no-index --find-links . kvattn
  as_user "$environment/bin/python" -I "$root/tests/python/alone.py"
  KVATTN_ISA=generic as_user expect '^generic$' "$environment/bin/python" -I -c \
    'import kvattn; print(kvattn.isa())'
  as_user try_tuner "$environment"
  try_llama "$environment/bin/kvattn-ggml"
  as_user try_plug_in "$(as_user "$environment/bin/kvattn-ggml" --file)"
}

# try_c_builds FOLDER: the C test, shared and static, through CMake and through pkg-config.
try_c_builds() {
  local options=() static=() flags program
  case $target in
    linux-aarch64) options=(-DCMAKE_SYSTEM_NAME=Linux "-DCMAKE_C_COMPILER=$cc") ;;
    windows-*)
      static=(-static)  # or they would need MinGW's DLLs
      options=(-DCMAKE_SYSTEM_NAME=Windows "-DCMAKE_C_COMPILER=$cc" -DCMAKE_EXE_LINKER_FLAGS=-static)
      ;;
    macos-*) options=(--toolchain "$root/cmake/zig.cmake" "-DKVATTN_ZIG=$root/build/zig/zig"
      -DKVATTN_ZIG_TARGET=aarch64-macos.11.0) ;;
  esac
  cmake -S "$root/tests/consumer/c" -B "$target" --log-level=WARNING "-DCMAKE_PREFIX_PATH=$1" \
    -DCMAKE_DISABLE_FIND_PACKAGE_xsimd=ON --no-warn-unused-cli "${options[@]}" >/dev/null
  cmake --build "$target" --parallel "$jobs" >/dev/null

  # pkg-config escapes the space in the path.
  # shellcheck disable=SC2162
  read -a flags < <(PKG_CONFIG_PATH=$1/lib/pkgconfig pkg-config --cflags --libs kvattn-c)
  "$cc" "$root/tests/c/c_test.c" "${flags[@]}" -lm -o "$target/by_pkg_config$exe"
  # shellcheck disable=SC2162
  read -a flags < <(PKG_CONFIG_PATH=$1/lib/pkgconfig pkg-config --static --cflags --libs kvattn-c)
  "$cc" "$root/tests/c/c_test.c" "${flags[@]/#-lkvattn/$1/lib/libkvattn.a}" -lm "${static[@]}" \
    -o "$target/by_pkg_config_static$exe"

  [[ $target != macos-* ]] || return 0
  for program in {c_test,by_pkg_config}{,_static}; do
    as_user try_c_program "$1" "$home/$target/$program$exe"
  done
}

# try_msvc_mode FOLDER: MSVC's own headers and libraries cannot be had, so it takes MinGW's.
try_msvc_mode() {
  local mingw=/usr/x86_64-w64-mingw32
  # Those headers put __declspec where only g++ takes it.
  clang --driver-mode=cl --target=x86_64-pc-windows-msvc /W4 /WX /GS- /Zl /c '/D__declspec(x)=' \
    /imsvc "$mingw/include" "/I$1/include" /Fomsvc.obj -- "$root/tests/c/c_test.c"
  # The runtimes differ in two names, and nothing reads MSVC's _fltused.
  lld-link -lldmingw /out:msvc.exe msvc.obj "$1/lib/kvattn.lib" \
    "$mingw"/lib/{crt2.o,lib{mingw32,mingwex,msvcrt,kernel32}.a} "$("$cc" -print-libgcc-file-name)" \
    /alternatename:{__image_base__=__ImageBase,__chkstk=___chkstk_ms,_fltused=main}
  as_user try_c_program "$1" "$home/msvc.exe"
}

try_unpacked_archive() {
  local folder=$home/kvattn-$version-$1
  use_target "$1"
  # shellcheck disable=SC2034 # the trials use it
  [[ $target != linux-x86_64 ]] || cc=cc run=()  # this machine's own compiler and glibc
  if [[ $target == windows-* ]]; then unzip -q "$folder.zip"; else tar -xf "$folder.tar.gz"; fi
  try_c_builds "$folder"
  case $target in
    linux-x86_64) try_llama "$folder/bin/kvattn-ggml" ;;
    windows-*) try_msvc_mode "$folder" ;;
    macos-*)
      expect 'Mach-O arm64.*Executable' llvm-readobj --file-header "$folder/bin/kvattn-tune"
      expect 'Mach-O arm64.*DynamicLibrary' llvm-readobj --file-header "$folder/$plug_in"
      expect '@rpath/libkvattn' llvm-objdump --macho --dylib-id "$folder/$library"
      return
      ;;
  esac
  as_user try_archive "$folder"
}

try_release() (
  install_missing clang pkg-config qemu-user unzip
  install_wine
  install_llama
  install_python programs/converter "${gguf_packages[@]}"
  make_home
  sha256sum --check --quiet SHA256SUMS
  PYTHONPATH=$root/bench/llama "$root/build/programs/converter/bin/python" -B -c \
    'import convert_llama, pathlib, sys; convert_llama.convert_llama(*map(pathlib.Path, sys.argv[1:]))' \
    "$root/build/models/HuggingFaceTB/SmolLM2-135M-Instruct" model.gguf

  try_unpacked_archive linux-x86_64
  try_wheel 3.11
  try_wheel 3.14
  for name in linux-aarch64 windows-x86_64 macos-arm64; do try_unpacked_archive "$name"; done
)

# scripts/ggml.sh --file, in the unpacked sdist. With these settings, ccache has the archives' kernels.
try_ggml_script() (
  export KVATTN_WERROR=OFF
  for preset in ggml-{windows,macos}; do root=$sources configure_preset "$preset" -DKVATTN_PORTABLE=ON; done
  file=$("$sources/scripts/ggml.sh" --file macos)
  expect 'Mach-O arm64.*DynamicLibrary' llvm-readobj --file-header "$file"
  check_kernels_apart "${file%/*}"

  use_target windows-x86_64  # last, as it sets the locale, which ccache heeds
  cd "$release/trials/$target" || exit
  file=$("$sources/scripts/ggml.sh" --file windows)
  check_needs "$file"
  check_kernels_apart "${file%/*}"
  try_plug_in "$file"
)
