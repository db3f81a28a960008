#!/usr/bin/env bash
# Builds the benchmarks for this CPU and runs them. All arguments go to Google Benchmark.
set -euo pipefail
# shellcheck source=scripts/common.sh
source "$(dirname "$0")/common.sh"

install_missing "${all_packages[@]}"
install_ggml
build_preset bench
exec "$root/build/bench/kvattn-bench" "$@"
