#!/usr/bin/env bash
# Builds the Python package for this CPU, and times transformers with it and without. See --help.
set -euo pipefail
# shellcheck source=scripts/common.sh
source "$(dirname "$0")/common.sh"

install_missing g++ make cmake libxsimd-dev
install_torch
site=$root/build/bench-python/site
if [[ ! -f $site/built || -n $(find "$root"/{CMakeLists.txt,cmake,include,integrations/python,src} \
  -type f -newer "$site/built" -print -quit) ]]; then
  echo "kvattn: building the Python package" >&2
  isa=$(best_isa)
  rm -rf "$site"
  CMAKE_BUILD_PARALLEL_LEVEL=$jobs torch_pip install --target "$site" --no-deps \
    -C build-dir=build/bench-python -C "cmake.define.KVATTN_ISAS=$isa" "$root"
  touch "$site/built"
fi
export PYTHONPATH=$site PYTHONPYCACHEPREFIX=$root/build/pycache
exec "$root/build/torch/bin/python" "$root/bench/python/main.py" "$@"
