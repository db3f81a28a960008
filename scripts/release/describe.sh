# shellcheck shell=bash
# shellcheck disable=SC2154 # common.sh and targets.sh set them
# What the release's files say of themselves: their licences, and an archive's ABOUT.txt.

# conda_licences FOLDER ENVIRONMENT PACKAGE...: copies them from micromamba's cache of packages.
conda_licences() {
  local package unpacked
  for package in "${@:3}"; do
    unpacked=$(sed -n 's/^ *"extracted_package_dir": "\(.*\)",$/\1/p' "$2/conda-meta/$package"-[0-9]*)
    cat "$unpacked"/info/licenses/* >"$1/${unpacked##*/}.txt"
  done
}

# copy_licences FOLDER: those of the code that is compiled into the target's files.
copy_licences() {
  local zig
  mkdir -p "$1"
  conda_licences "$1" "$root/build/headers" cli11 eigen fmt nlohmann_json rapidjson xsimd
  conda_licences "$1" "$toolchains/ggml" llama.cpp
  echo "The tuner has Eigen's code, unchanged. Its source is at https://gitlab.com/libeigen/eigen." \
    >"$1/eigen-source.txt"
  case $target in
    linux-*)
      cat "$toolchains/$target/share/licenses/gcc/RUNTIME.LIBRARY.EXCEPTION" \
        /usr/share/common-licenses/GPL-3 >"$1/gcc-runtime.txt"
      ;;
    windows-*)
      cp /usr/share/doc/gcc-mingw-w64-base/copyright "$1/gcc-runtime.txt"
      cp /usr/share/doc/mingw-w64-common/copyright "$1/mingw-w64.txt"
      ;;
    macos-*)
      zig=$(dirname "$(realpath "$root/build/zig/zig")")
      cp "$zig/LICENSE" "$1/zig-runtime.txt"
      cat "$zig"/lib/{libcxx,libcxxabi,libunwind}/LICENSE.TXT >"$1/llvm-runtime.txt"
      ;;
  esac
}

# copy_nanobind_licences FOLDER: the second is the comment that a header starts with.
copy_nanobind_licences() {
  local nanobind
  nanobind=$(dirname "$("$python" -m nanobind --cmake_dir)")
  cp "$nanobind"-*.dist-info/licenses/LICENSE "$1/nanobind.txt"
  sed '/\*\//q' "$nanobind/ext/robin_map/include/tsl/robin_map.h" >"$1/robin-map.txt"
}

# about FOLDER VERDICT: prints an archive's ABOUT.txt.
about() {
  local needs static='the static C library' copied='the plug-in to copy beside llama.cpp'
  case $target in
    linux-*) needs="Linux with glibc $oldest_glibc or later" ;;
    windows-*) needs='64-bit Windows' static+=", for MinGW's g++" ;;
    macos-*) needs='macOS 11 or later' static+=", for zig's libc++" copied='the same file' ;;
  esac
  printf '%s\n\n' "${1##*/}: KV caches and attention kernels for CPUs." \
    "It needs $needs. This folder may be moved. Each file picks its kernels for the CPU." "$2" |
    fmt -w 100
  while IFS='|' read -r path meaning; do
    [[ ! -e $1/$path ]] || printf '  %-34s %s\n' "$path" "$meaning"
  done <<LIST
bin/kvattn-tune$exe|finds the best cache format for a model and a CPU
bin/kvattn-ggml|runs a llama.cpp program with kvattn's attention
lib/kvattn/libkvattn-ggml.dylib|the plug-in for llama.cpp, to preload
$plug_in|$copied
$library|the C library
lib/kvattn.lib|its import library for MSVC
lib/libkvattn.dll.a|its import library for MinGW
lib/libkvattn.a|$static
include/kvattn|kvattn.h, and the C++ headers, which need xsimd
share/kvattn/cmake|for find_package(kvattn); pkg-config has kvattn-c and kvattn
share/doc/kvattn|the manual, the examples and the licences
LIST
}
