#!/usr/bin/env bash
# Fuzzes the prompt loader and the configuration parser for five minutes, under ASan and UBSan. All
# arguments go to libFuzzer.
set -euo pipefail
# shellcheck source=.ci/common.sh
source "$(dirname "$0")/common.sh"

install_missing "${all_packages[@]}" clang libclang-rt-dev libomp-dev
install_ggml
build_targets sanitize-all kvattn-fuzz
cd "$root/build/sanitize-all"
mkdir -p corpus
exec ./kvattn-fuzz corpus -dict="$root/tests/fuzz/words.dict" -max_total_time=300 "$@"
