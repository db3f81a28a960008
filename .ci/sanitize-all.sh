#!/usr/bin/env bash
# As sanitize.sh, with every test, the tuner, the engine, the examples, and UBSan's checks of pointers
# in the kernels. All arguments go to ctest.
set -euo pipefail
# shellcheck source=.ci/common.sh
source "$(dirname "$0")/common.sh"

install_missing "${all_packages[@]}" clang libclang-rt-dev libomp-dev libopenmpi-dev openmpi-bin
install_ggml
build_preset sanitize-all
test_preset sanitize-all "$@"
