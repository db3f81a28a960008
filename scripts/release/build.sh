# shellcheck shell=bash
# shellcheck disable=SC2154 # common.sh sets root and jobs
# Makes each of the release's files.

# shellcheck source=scripts/release/targets.sh
source "$root/scripts/release/targets.sh"
# shellcheck source=scripts/release/inspect.sh
source "$root/scripts/release/inspect.sh"
# shellcheck source=scripts/release/try.sh
source "$root/scripts/release/try.sh"
# shellcheck source=scripts/release/describe.sh
source "$root/scripts/release/describe.sh"

dist=$release/dist
sources=$release/source
version=$(sed -n 's/^project(kvattn VERSION \([0-9.]*\).*/\1/p' "$root/CMakeLists.txt")
unset KVATTN_ISA

# It is unpacked in build/release/source, which then looks like a checkout with its tools installed.
make_sdist() {
  use_python_to_build 3.12
  "$python" -m build --sdist --no-isolation --outdir "$dist" "$root" >/dev/null
  check_sdist "$dist/kvattn-$version.tar.gz"
  mkdir -p "$sources/build"
  tar -xf "$dist/kvattn-$version.tar.gz" -C "$sources" --strip-components=1
  ln -s "$root"/build/{headers,toolchains,zig} "$toolchains/ggml" "$sources/build"
}

# make_archive TARGET: one build, whose kernels all of the archive's files share.
make_archive() (
  use_target "$1"
  build=$sources/build/release-$target folder=$release/kvattn-$version-$target
  root=$sources KVATTN_WERROR=OFF configure_preset "release-$target"
  # For Arm, g++ prints pages of notes on its own history.
  if ! cmake --build "$build" --parallel "$jobs" 2>&1 | tee "$build/log" |
    grep --line-buffered '^\[\|warning:' >&2; then
    cat "$build/log" >&2
    exit 1
  fi
  cmake --install "$build" --prefix "$folder" >/dev/null
  case $target in
    linux-*) "${cc%gcc}strip" --strip-debug "$folder/lib/libkvattn.a" ;;  # libstdc++'s is large
    windows-*)  # for MSVC
      llvm-dlltool -m i386:x86-64 -D libkvattn.dll -d "$build/src/c/kvattn.def" -l "$folder/lib/kvattn.lib"
      ;;
  esac
  copy_licences "$folder/share/doc/kvattn/licenses"

  check_binaries "$folder"
  [[ $target == linux-* ]] || check_kernels_apart "$build"
  build_trials "$folder"
  cd "$release/trials/$target" || exit
  verdict='ONLY LINKED: none of these files has ever been run.'
  if ((${#run[@]})); then
    try_archive "$folder"
    case ${run[0]} in
      wine) verdict='EMULATED: under wine, and never on Windows,' ;;
      qemu-*) verdict="EMULATED: under qemu, with glibc $oldest_glibc, and never on such a CPU," ;;
      *) verdict="RUN: with glibc $oldest_glibc," ;;
    esac
    verdict+=" this tuner finished a search, this shared C library passed its test program, and this"
    verdict+=" plug-in computed attention for ggml."
  fi
  about "$folder" "$verdict" >"$folder/ABOUT.txt"

  cd "$release" || exit
  if [[ $target == windows-* ]]; then
    zip -qrX "$dist/${folder##*/}.zip" "${folder##*/}"
  else
    tar -czf "$dist/${folder##*/}.tar.gz" --sort=name --owner=0 --group=0 "${folder##*/}"
  fi
)

# nanobind has the stable ABI from Python 3.12 on. Its split mode would cover 3.11 too, but needs
# another package at run time, and a shared C++ runtime.
make_wheels() {
  use_target linux-x86_64
  make_wheel 3.11 cp311-cp311
  make_wheel 3.12 cp312-abi3 -C wheel.py-api=cp312
}

# make_wheel PYTHON-VERSION TAG [OPTION...]: it has the flags of the archive for x86-64, and a build
# folder as deep, so ccache has all but the module already.
make_wheel() {
  local build=$sources/build/wheel-$1 platform=manylinux_${oldest_glibc/./_}_x86_64 rating
  local wheel=$dist/kvattn-$version-$2-$platform.whl
  use_python_to_build "$1"
  copy_licences "$sources/licenses"
  copy_nanobind_licences "$sources/licenses"
  CMAKE_GENERATOR='Unix Makefiles' CMAKE_BUILD_PARALLEL_LEVEL=$jobs \
    "$python" -m build --wheel --no-isolation --outdir "$dist" "$sources" -C "build-dir=$build" \
    -C cmake.args=--preset=release-linux-x86_64 -C cmake.define.KVATTN_BUILD_TUNER=ON \
    -C "wheel.tags=$2-$platform" -C 'wheel.license-files=LICENSE;licenses/*' "${@:3}" >&2

  rating=$("$python" -m auditwheel show "$wheel" | tr '\n' ' ')
  if ! [[ $rating =~ platform\ tag:\ +\"manylinux_2_([0-9]+)_x86_64\" ]] ||
    ((BASH_REMATCH[1] > ${oldest_glibc#2.})); then
    printf '%s\nkvattn: auditwheel does not agree with %s\n' "$rating" "$platform" >&2
    exit 1
  fi
  echo "kvattn: auditwheel allows ${wheel##*/} the ${BASH_REMATCH[0]}"
  "$python" -m zipfile --extract "$wheel" "$build/unpacked"
  check_binaries "$build/unpacked"
}
