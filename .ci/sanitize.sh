#!/usr/bin/env bash
# Runs the library's and the preload's tests under clang, with ASan and UBSan. All arguments go to ctest.
set -euo pipefail
# shellcheck source=.ci/common.sh
source "$(dirname "$0")/common.sh"

install_missing "${all_packages[@]}" clang libclang-rt-dev libomp-dev
install_ggml
build_preset sanitize
# These sweep numbers over code that the others reach, in more than half of the kernel tests' time.
export GTEST_FILTER='-*.AttendsToHarshInputs:*.ObeysWindows:SmallWeights.KeepItAtAnyLead*'
test_preset sanitize "$@"
