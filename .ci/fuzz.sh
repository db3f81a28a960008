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
# The seeds are files of the versions that are only read, each after two bytes that choose its model.
exec ./kvattn-fuzz corpus "$root/tests/fuzz/seeds" -dict="$root/tests/fuzz/words.dict" \
  -max_total_time=300 "$@"
