#!/usr/bin/env bash
# Runs a llama.cpp or whisper.cpp program with kvattn's attention: builds libkvattn-ggml.so if that
# is needed, and then becomes the command that it is given, with the library preloaded. With --file,
# it builds the library for a system, and prints its path.
set -euo pipefail

if [[ $# == 0 || $1 == -h || $1 == --help ]]; then
  echo "Runs a llama.cpp or whisper.cpp program with kvattn's attention. Give it the whole command:" >&2
  echo "  $0 llama-server -m model.gguf -ctk q8_0 -ctv q8_0" >&2
  echo "Or it builds the file to copy beside such a program, and prints its path:" >&2
  echo "  $0 --file linux|windows|macos" >&2
  exit $(($# == 0 ? 2 : 0))
fi
preset=preload file=libkvattn-ggml.so
if [[ $1 == --file ]]; then
  case ${*:2} in
    linux) file=libggml-cpu-kvattn.so ;;
    windows) preset=ggml-windows file=ggml-cpu-kvattn.dll ;;
    macos) preset=ggml-macos file=libkvattn-ggml.dylib ;;
    *) echo "kvattn: --file takes one of linux, windows and macos" >&2 && exit 2 ;;
  esac
elif ! type -P -- "$1" >/dev/null && [[ ! -e $1 ]]; then
  echo "kvattn: there is no program '$1'" >&2
  exit 127
fi

# Says where ggml's headers are. For the system's, or to let CMake download them, it says nothing.
find_headers() {
  local folder=${KVATTN_GGML_DIR:-}
  if [[ -n $folder ]]; then
    if [[ ! -f $folder/include/ggml-cpu.h && ! -f $folder/ggml/include/ggml-cpu.h ]]; then
      echo "kvattn: KVATTN_GGML_DIR is '$folder', which has no include/ggml-cpu.h" >&2
      return 1
    fi
    realpath "$folder"
  elif [[ $preset == preload ]] && "${CXX:-c++}" -fsyntax-only -x c++ -include ggml-cpu.h - \
    <<<'auto f = ggml_custom_4d;' 2>/dev/null; then
    return
  elif [[ -e $root/build/ggml/complete ]]; then
    echo "$root/build/ggml"
  elif command -v micromamba >/dev/null && install_conda ggml-headers --no-deps "$conda_llama"; then
    echo "$root/build/ggml-headers"
  fi
}

install_tools() {
  case $preset in
    preload) install_missing g++ make cmake libxsimd-dev ;;
    ggml-windows) install_missing make cmake g++-mingw-w64-x86-64-posix lld ;;
    ggml-macos) install_missing make cmake && install_zig ;;
  esac
}

is_built() {
  [[ -f $built && -f ${built%/*}/$file ]] &&
    [[ -z ${KVATTN_GGML_DIR:-} || $(<"$built") == "$(realpath -m "$KVATTN_GGML_DIR")" ]] &&
    [[ -z $(find "$root"/{CMakeLists.txt,cmake,include,integrations/ggml,src} -type f \
      -newer "$built" -print -quit) ]]
}

# In a shell of its own, so that the command's environment stays as it was.
folder=$(
  exec 3>&1 >&2 </dev/null
  set -e  # which a command substitution turns off
  shopt -s inherit_errexit
  unset LD_PRELOAD
  # shellcheck source=scripts/common.sh
  source "$(dirname "$(realpath "$0")")/common.sh"
  built=$root/build/$preset/built
  if ! is_built; then
    mkdir -p "${built%/*}"
    exec 4>"$built.lock"
    flock 4
  fi
  if ! is_built; then  # another run may have built it meanwhile
    echo "kvattn: building $file, which takes a few minutes the first time"
    install_tools || echo "kvattn: trying to build without those"
    headers=$(find_headers)
    options=("-DKVATTN_GGML_DIR=$headers")
    # The system's xsimd lies among headers that a compiler for another system must not see.
    if [[ $preset != preload ]] && ! install_newest_headers; then
      options+=(-DCMAKE_DISABLE_FIND_PACKAGE_xsimd=ON)
    fi
    echo "$headers" >"$built.next"  # dated before the build, so that an edit during it counts
    build_preset "$preset" "${options[@]}"
    mv "$built.next" "$built"
  fi
  echo "${built%/*}" >&3
)
[[ $1 == --file ]] || exec "$folder/kvattn-ggml" "$@"
echo "$folder/$file"
