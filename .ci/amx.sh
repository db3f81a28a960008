#!/usr/bin/env bash
# Runs the kernels' tests on Intel's AMX, by the emulator in tests/amx, and counts the instructions
# for each tile product. The rest of those kernels is AVX-512 with bf16, so on a CPU without that it
# only compiles them.
set -euo pipefail
# shellcheck source=.ci/common.sh
source "$(dirname "$0")/common.sh"

if [[ $(uname -m) != x86_64 ]]; then
  echo "kvattn: AMX was neither compiled nor run, as this is no x86 machine"
  exit
fi
install_missing "${all_packages[@]}"
unset KVATTN_ISA KVATTN_AMX_FAULT
build_targets amx kvattn-tests kvattn-tests-simd-amx
cd "$root/build/amx"
run_tests() { ctest --parallel "$jobs" --output-on-failure --no-tests=error -R "$1"; }

if [[ ! -d tests/amx ]]; then
  run_tests '^(library|simd)\.amx'
  echo "kvattn: the kernels' tests ran on this CPU's own AMX, and those that need the emulator did not"
  exit
fi
build_targets amx kvattn-tests-amx kvattn-tests-amx-headers kvattn-amx-count
if ! grep -qw avx512_bf16 /proc/cpuinfo; then
  echo "kvattn: AMX was only compiled, as this CPU lacks AVX-512 with bf16"
  exit
fi
run_tests '^((library|simd)\.)?amx'
./kvattn-amx-count
