#!/usr/bin/env bash
# Builds the Python package, and times transformers with it and without. See --help.
set -euo pipefail
# shellcheck source=scripts/common.sh
source "$(dirname "$0")/common.sh"

install_package
exec "$root/build/torch/bin/python" "$root/bench/python/main.py" "$@"
