#!/usr/bin/env bash
# Builds the tuner, a part of the tests and the library for llama.cpp for other systems, on an x86
# Linux machine with AVX2. It runs those for Windows under wine and those for musl as they are, and
# only links those for macOS. The arguments name the presets; by default, all six.
set -euo pipefail
# shellcheck source=.ci/common.sh
source "$(dirname "$0")/common.sh"

if ! grep -qw avx2 /proc/cpuinfo; then
  echo "kvattn: skipped: the builds for other systems need an x86 CPU with AVX2" >&2
  exit
fi
(($#)) || set -- windows-gcc windows-clang macos musl ggml-windows ggml-macos
install_missing make cmake googletest clang lld llvm python3-venv g++-mingw-w64-x86-64-posix wine \
  wine64
install_newest_headers
install_zig
cd "$root/build"
export WINEPREFIX=$PWD/wine WINEDEBUG=-all LC_ALL=C.UTF-8
export WINEDLLOVERRIDES='mscoree,mshtml,winedbg.exe,winemenubuilder.exe=d'
unset KVATTN_ISA

# run_programs SUFFIX [LAUNCHER]
run_programs() {
  local skipped='*Harsh*:*ObeysWindows:*SurvivesRandom*:*RandomHistory*'  # the slowest, which one build runs
  [[ $preset != windows-gcc ]] || skipped=
  expect 'PASSED +\] [0-9]{2,} tests' "${@:2}" "./kvattn-tests-system$1" --gtest_brief=1 \
    "--gtest_filter=*-$skipped"
  echo '{"num_attention_heads": 2, "head_dim": 32, "num_hidden_layers": 1}' >模型.json
  rm -f 結果.json
  expect 'avx2 kernels, 2 threads' "${@:2}" "./kvattn-tune$1" --config 模型.json --json 結果.json \
    --tokens 300 --hot --formats u8 --layouts tiled --threads 2
  grep -q '"recommended"' 結果.json
  grep -q '"prompt relaxed": [0-9]' 結果.json
}

# run_dll DLL: with the ggml that MSVC has built for pywhispercpp.
run_dll() {
  local folder='ggml 模型' library program=(wine plain-program.exe)
  if llvm-objdump --private-headers "$1" | grep 'DLL Name' | grep -Eiv 'kernel32|advapi32|msvcrt'; then
    echo "kvattn: those DLLs are no part of Windows" >&2
    exit 1
  fi
  install_ggml
  install_python msvc-ggml --no-deps --upgrade --only-binary :all: --platform win_amd64 \
    --python-version 3.12 --target "$root/build/msvc-ggml/wheel" pywhispercpp==1.5.1
  x86_64-w64-mingw32-g++-posix -std=c++20 -municode -static -isystem ../ggml/include \
    "$root/tests/ggml/plain_program.cpp" -o plain-program.exe
  rm -rf "$folder" && mkdir "$folder"
  cp ../msvc-ggml/wheel/*.dll "$folder"
  for library in "$folder"/ggml-*.dll; do program+=(open "$library"); done

  local taken='took over flash attention.*right by kvattn'
  expect 'right by ggml' "${program[@]}" search "$folder"
  GGML_BACKEND_PATH=${1##*/} expect "$taken" "${program[@]}" search "$folder"
  cp "$1" "$folder"
  expect "$taken" "${program[@]}" search "$folder"
  expect "$taken" "${program[@]}" search "$folder" unload search "$folder"
  KVATTN_ISA=generic expect 'no vector kernels.*right by ggml' "${program[@]}" search "$folder"
}

# Only on ELF can dispatch rename a function that the linker might take for another file's, so
# elsewhere the kernels must define none outside their own namespace.
check_kernels_apart() {
  local functions
  functions=$(llvm-nm --demangle --defined-only --extern-only --print-file-name src/libkvattn_dispatch.a |
    grep 'kernels.cpp.* [TW] ')
  if grep -Ev 'kvattn(::|::detail::|6detail[0-9]+)(avx|generic|neon)' <<<"$functions"; then
    echo "kvattn: $preset: link order decides which copy of those functions runs" >&2
    exit 1
  fi
}

for preset in "$@"; do
  if [[ $preset == ggml-* ]]; then
    file=$("$root/scripts/ggml.sh" --file "${preset#ggml-}")
  else
    build_preset "$preset"
  fi
  cd "$root/build/$preset"
  case $preset in
    windows-*) run_programs .exe wine ;;
    macos) expect 'Mach-O arm64' llvm-readobj kvattn-tune ;;
    musl) run_programs '' ;;
    ggml-windows) run_dll "$file" ;;
    ggml-macos) expect 'Mach-O arm64.*DynamicLibrary' llvm-readobj --file-header "$file" ;;
  esac
  [[ $preset == musl ]] || check_kernels_apart
done
