#!/usr/bin/env bash
# Builds everything and runs the tests, for each instruction set that this CPU has. All arguments
# go to ctest.
set -euo pipefail
# shellcheck source=scripts/common.sh
source "$(dirname "$0")/common.sh"

install_missing "${all_packages[@]}" libopenmpi-dev openmpi-bin
install_ggml
build_preset test
test_preset test "$@"
