#!/usr/bin/env bash
# Builds everything and runs the tests, for the plainest and the best instruction set of this CPU,
# or for each one with KVATTN_TEST_ISAS=all. With --quick, it builds and runs only the library's own
# tests, for the best. All other arguments go to ctest.
set -euo pipefail
# shellcheck source=scripts/common.sh
source "$(dirname "$0")/common.sh"

preset='test'
arguments=()
for argument in "$@"; do
  if [[ $argument == --quick ]]; then preset=quick; else arguments+=("$argument"); fi
done

install_missing "${all_packages[@]}"
[[ $preset == quick ]] || install_missing libopenmpi-dev openmpi-bin
install_ggml
build_preset "$preset"
test_preset "$preset" "${arguments[@]}"
