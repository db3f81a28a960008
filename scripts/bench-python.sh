#!/usr/bin/env bash
# Builds the Python package, and times transformers with it and without. See --help.
set -euo pipefail
# shellcheck source=scripts/common.sh
source "$(dirname "$0")/common.sh"

install_missing g++ make cmake libxsimd-dev
install_torch
echo "kvattn: building the Python package" >&2
CMAKE_BUILD_PARALLEL_LEVEL=$jobs torch_pip install --force-reinstall --no-deps \
  -C build-dir=build/bench-python "$root"
exec "$root/build/torch/bin/python" "$root/bench/python/main.py" "$@"
