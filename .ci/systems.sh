#!/usr/bin/env bash
# Builds the tuner and a part of the tests for other systems, on an x86 Linux machine with AVX2. It
# runs those for Windows under wine and those for musl as they are, and only links the tests for
# macOS. The arguments name the presets; by default, all four.
set -euo pipefail
# shellcheck source=.ci/common.sh
source "$(dirname "$0")/common.sh"
# shellcheck source=scripts/release/inspect.sh
source "$root/scripts/release/inspect.sh"

if ! grep -qw avx2 /proc/cpuinfo; then
  echo "kvattn: skipped: the builds for other systems need an x86 CPU with AVX2" >&2
  exit
fi
(($#)) || set -- windows-gcc windows-clang macos musl
install_missing make cmake googletest clang llvm
install_wine
install_newest_headers
install_zig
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

for preset in "$@"; do
  build_preset "$preset"
  cd "$root/build/$preset"
  case $preset in
    windows-*) run_programs .exe wine ;;
    macos) expect 'Mach-O arm64' llvm-readobj kvattn-tests-system ;;
    musl) run_programs '' ;;
  esac
  [[ $preset == musl ]] || check_kernels_apart "$PWD"
done
