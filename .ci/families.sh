#!/usr/bin/env bash
# Checks the tuner's defaults for omitted fields against each model family of transformers.
set -euo pipefail
# shellcheck source=.ci/common.sh
source "$(dirname "$0")/common.sh"

install_missing "${all_packages[@]}"
install_torch
build_targets test kvattn-tune
exec "$root/build/torch/bin/python" -B "$root/bench/tune/families.py" check "$root/build/test/kvattn-tune"
