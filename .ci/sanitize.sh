#!/usr/bin/env bash
# Runs the tests under clang, with AddressSanitizer and UndefinedBehaviorSanitizer.
set -euo pipefail
# shellcheck source=.ci/common.sh
source "$(dirname "$0")/common.sh"

install_missing "${all_packages[@]}" clang libclang-rt-dev libomp-dev
install_ggml
build_preset sanitize
test_preset sanitize "$@"
