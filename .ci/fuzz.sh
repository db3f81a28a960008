#!/usr/bin/env bash
# Fuzzes the prompt loader, the configuration parser and the tuner's reader of a config.json, for
# five minutes in all, under ASan and UBSan. All arguments go to both runs of libFuzzer.
set -euo pipefail
# shellcheck source=.ci/common.sh
source "$(dirname "$0")/common.sh"

install_missing "${all_packages[@]}" clang libclang-rt-dev libomp-dev
install_ggml
build_targets sanitize-all kvattn-fuzz kvattn-fuzz-model-config
cd "$root/build/sanitize-all"
mkdir -p corpus model-config-corpus

# Each seed starts with the two bytes that fuzz.cpp describes. Those for versions 3 and 4 have no
# more, as the program writes these files itself.
./kvattn-fuzz corpus "$root/tests/fuzz/seeds" -dict="$root/tests/fuzz/words.dict" \
  -max_total_time=210 "$@"

# The dictionary has every name that the reader's source quotes.
grep -ohE '"[a-z][a-z0-9_]{2,60}"' "$root"/bench/tune/config/* | sort -u >model-config.dict
./kvattn-fuzz-model-config model-config-corpus "$root/examples/configs" -dict=model-config.dict \
  -max_total_time=90 "$@"
