#!/usr/bin/env bash
# Runs the library's and the preload's tests under clang, with ASan and UBSan. All arguments go to ctest.
set -euo pipefail
# shellcheck source=.ci/common.sh
source "$(dirname "$0")/common.sh"

install_missing "${all_packages[@]}" clang libclang-rt-dev libomp-dev
install_ggml
build_preset sanitize
test_preset sanitize "$@"
