#!/usr/bin/env bash
# Builds the tuner and a part of the tests for other systems, on an x86 Linux machine with AVX2. It
# runs those for Windows under wine and those for musl as they are, and only links those for macOS.
# The arguments name the presets; by default, all four.
set -euo pipefail
# shellcheck source=.ci/common.sh
source "$(dirname "$0")/common.sh"

if ! grep -qw avx2 /proc/cpuinfo; then
  echo "kvattn: skipped: the builds for other systems need an x86 CPU with AVX2" >&2
  exit
fi
(($#)) || set -- windows-gcc windows-clang macos musl
install_missing make cmake googletest clang lld llvm python3-venv g++-mingw-w64-x86-64-posix wine \
  wine64
install_newest_headers
install_python zig ziglang==0.17.1
cd "$root/build"
ln -sf "$PWD"/zig/lib/python3*/site-packages/ziglang/zig zig/zig
export ZIG_GLOBAL_CACHE_DIR=$PWD/zig-cache WINEPREFIX=$PWD/wine WINEDEBUG=-all LC_ALL=C.UTF-8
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
}

# Only on ELF can dispatch rename a function that the linker might take for another file's, so
# elsewhere the kernels must define none outside their own namespace.
check_kernels_apart() {
  local functions
  functions=$(llvm-nm --demangle --defined-only --extern-only --print-file-name src/libkvattn_dispatch.a |
    grep 'kernels.cpp.* [TW] ')
  if grep -Ev 'kvattn(::|::detail::|6detail[0-9]+)(avx|neon)' <<<"$functions"; then
    echo "kvattn: $preset: link order decides which copy of those functions runs" >&2
    exit 1
  fi
}

for preset in "$@"; do
  build_preset "$preset"
  cd "$root/build/$preset"
  case $preset in
    windows-*) run_programs .exe wine ;;
    macos) expect 'Mach-O arm64' llvm-readobj kvattn-tune ;;
    musl) run_programs '' ;;
  esac
  [[ $preset == musl ]] || check_kernels_apart
done
