#!/usr/bin/env bash
# Runs the users' scripts that compile the kernels for this CPU alone, which the tests' builds do not.
set -euo pipefail
# shellcheck source=.ci/common.sh
source "$(dirname "$0")/common.sh"

cd "$root"
expect 'beats the default|is not the fastest' scripts/tune.sh --report
expect 'using Keys' scripts/tune.sh --skip-sets --heads 2 --head-dim 32 --tokens 300 --hot \
  --formats u8 --layouts tiled
expect Paris scripts/engine.sh --prompt 'The capital of France is' --cache kv_cache_precision=u8
expect dispatch/ scripts/bench.sh --benchmark_list_tests
