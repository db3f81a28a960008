# shellcheck shell=bash
# shellcheck disable=SC2154 # common.sh sets root and conda_llama
# The systems that the release has an archive for: their compilers, and how their programs run here.

release=$root/build/release
toolchains=$root/build/toolchains
oldest_glibc=2.28

# use_target TARGET: installs its tools, and describes it in these variables:
#   cc, cxx   its compilers
#   run       what goes before one of its programs, to run it here
#   exe       a program's suffix
#   library   the shared C library, from the archive's top
#   plug_in   the file to copy beside llama.cpp, likewise
# shellcheck disable=SC2034 # the other files use them
use_target() {
  target=$1 exe='' run=() library=lib/libkvattn.so plug_in=lib/kvattn/libggml-cpu-kvattn.so
  case $target in
    linux-*) use_linux "${target#linux-}" ;;
    windows-x86_64)
      install_wine
      cc=x86_64-w64-mingw32-gcc-posix cxx=x86_64-w64-mingw32-g++-posix run=(wine) exe=.exe
      library=bin/libkvattn.dll plug_in=lib/kvattn/ggml-cpu-kvattn.dll
      ;;
    macos-arm64)
      install_zig
      install_conda toolchains/lld lld=22.1.6
      cc=$release/source/build/release-$target/zig/cc library=lib/libkvattn.dylib
      ;;
  esac
}

# Its programs run on the glibc that they were built for, and not on this machine's.
# shellcheck disable=SC2034
use_linux() {
  local platform=linux-${1/x86_64/64} triple=$1-conda-linux-gnu
  install_conda "toolchains/$target" "gxx_impl_$platform=15.2.0" "sysroot_$platform=$oldest_glibc"
  cc=$toolchains/$target/bin/$triple-gcc cxx=$toolchains/$target/bin/$triple-g++
  local glibc=$toolchains/$target/$triple/sysroot/lib64 runtime
  runtime=$(dirname "$("$cxx" -print-libgcc-file-name)")  # ggml needs a shared C++ runtime
  run=("$glibc/ld-$oldest_glibc.so" --library-path "$glibc:$runtime")
  if [[ $1 == aarch64 ]]; then
    install_missing qemu-user
    run=(qemu-aarch64 "${run[@]}")
  fi
}

# use_python VERSION: installs conda-forge's, and sets `python` to it.
use_python() {
  install_conda "toolchains/python-$1" "python=$1" pip
  python=$toolchains/python-$1/bin/python
}

# The same, with the packages that build and check a wheel.
use_python_to_build() {
  use_python "$1"
  PIP_ROOT_USER_ACTION=ignore "$python" -m pip install --quiet --disable-pip-version-check \
    auditwheel==6.8.2 build==1.6.1 nanobind==3.1.0 numpy==2.4.6 scikit-build-core==1.2.1 >&2
}

install_ggml_headers() { install_conda toolchains/ggml --no-deps "$conda_llama"; }
