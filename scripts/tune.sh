#!/usr/bin/env bash
# Builds the tuner for this CPU and runs it. All arguments go to the tuner; try --help.
# With --report, it prints a short report on the CPU and its instruction sets.
set -euo pipefail
# shellcheck source=scripts/common.sh
source "$(dirname "$0")/common.sh"

install_missing "${tuner_packages[@]}"
build_preset tune
exec "$root/build/tune/kvattn-tune" "$@"
