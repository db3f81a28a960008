#!/usr/bin/env bash
# Runs the kernels' tests on emulated CPUs: four of Arm and, on an x86 machine, other x86 ones,
# one of them of 32 bits. Emulation is slow, so it takes a part of them that reaches every
# format and layout.
set -euo pipefail
# shellcheck source=.ci/common.sh
source "$(dirname "$0")/common.sh"

install_missing "${all_packages[@]}" clang g++-aarch64-linux-gnu qemu-user
quick='Dispatch.*:Format.*:Prompt*:*Fixture.*:Stores/KnownFault.*:Shapes.EveryPair*:ExternalView.ABad*'
quick+=':FloatMode.*:SmallWeights.KeepTheir*'
more='Shapes.Every*:*.ReadsBack*:*_tiled.AttendsToARagged*:*_f16_tiled.Combines*'
more+=':Conformance_u8_32_tiled.AttendsToHarsh*'
bf16='Dispatch.*:Plan.*:Shapes.EveryPair*:*_bf16_tiled.*:*bf16_0231.AttendsAt*'
direct='Dispatch.*:Plan.*:TileKernels.*:Matrix.*:Relaxed.*'
conformance=$(printf 'Conformance_%s.*:' {bf16,u8_32}_{tiled,0213} {f16,s4_32,u8_channel,compact3}_tiled \
  odd_{bf16,u8_head}_tiled)'Conformance_latent.*'

# run_as ISA FILTER COMMAND...: the tests must choose that instruction set, and pass.
run_as() { KVATTN_EXPECTED_ISA=$1 passes "${@:2}"; }

unset KVATTN_ISA KVATTN_PREFETCH
export KVATTN_EXPECTED_PREFETCH=l2
build_preset arm
cd "$root/build/arm"
arm=(qemu-aarch64 -L /usr/aarch64-linux-gnu -cpu)
# A test that is renamed must not drop out unseen.
IFS=: read -ra patterns <<<"$quick:$more:$bf16:$direct:$conformance"
for pattern in "${patterns[@]}"; do
  expect $'\n  [A-Z]' "${arm[@]}" max ./kvattn-tests --gtest_list_tests "--gtest_filter=$pattern" \
    >/dev/null
done
run_as neon "$quick:$more" "${arm[@]}" cortex-a72 ./kvattn-tests &
run_as neon_dotprod "$quick:$more" "${arm[@]}" neoverse-n1 ./kvattn-tests
wait $!
KVATTN_ISA=neon_bf16 run_as neon_bf16 "$bf16" "${arm[@]}" max ./kvattn-tests &
run_as neon_mmla "$direct" "${arm[@]}" max ./kvattn-tests
wait $!
# Its conformance suite, on a store for each way in which it uses the matrix unit.
GTEST_TOTAL_SHARDS=2 GTEST_SHARD_INDEX=0 run_as neon_mmla "$conformance" "${arm[@]}" max ./kvattn-tests &
GTEST_TOTAL_SHARDS=2 GTEST_SHARD_INDEX=1 run_as neon_mmla "$conformance" "${arm[@]}" max ./kvattn-tests
wait $!
run_as neon '*' "${arm[@]}" cortex-a72 ./kvattn-tests-simd-neon
run_as neon_dotprod '*' "${arm[@]}" neoverse-n1 ./kvattn-tests-simd-neon_dotprod
run_as neon_bf16 '*' "${arm[@]}" max ./kvattn-tests-simd-neon_bf16
run_as neon_mmla '*' "${arm[@]}" max ./kvattn-tests-simd-neon_mmla

if [[ $(uname -m) == x86_64 ]] && grep -qw avx2 /proc/cpuinfo; then
  KVATTN_TEST_ISAS=all build_targets test kvattn-tests
  cd "$root/build/test"
  run_as generic "$quick" qemu-x86_64 -cpu Nehalem ./kvattn-tests &
  run_as avx2 "$quick" qemu-x86_64 -cpu Haswell ./kvattn-tests
  wait $!

  # Features count whoever made the CPU, but only AMD's family 26 is a Zen 5.
  choices() { run_as avx2 'Dispatch.*' qemu-x86_64 -cpu "$1" ./kvattn-tests; }
  choices Dhyana
  choices Haswell,family=26
  KVATTN_EXPECTED_PREFETCH=l1 choices EPYC,family=26
  KVATTN_EXPECTED_PREFETCH=none KVATTN_PREFETCH=none choices EPYC,family=26

  install_missing g++-i686-linux-gnu
  i686-linux-gnu-g++ -std=c++20 -O1 -msse2 -mfpmath=sse -static "-I$root/include" \
    -idirafter /usr/include "$root/tests/smoke/narrow_pointers.cpp" -o narrow_pointers
  qemu-i386 ./narrow_pointers
fi
