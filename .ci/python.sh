#!/usr/bin/env bash
# Builds the Python package's wheel, tests it as installed, and checks its types against torch's and
# transformers'. All arguments go to pytest.
set -euo pipefail
# shellcheck source=.ci/common.sh
source "$(dirname "$0")/common.sh"

install_missing "${all_packages[@]}"
install_torch
cd "$root"

# With the test build's instruction sets, compiler and generator, ccache has its kernels already.
configure_preset test
setting() { sed -n "s/^$1:[A-Z]*=//p" build/test/CMakeCache.txt; }
rm -rf build/wheel/dist build/wheel/CMakeCache.txt
CXX=$(setting CMAKE_CXX_COMPILER) CMAKE_GENERATOR=$(setting CMAKE_GENERATOR) \
  CMAKE_BUILD_PARALLEL_LEVEL=$jobs torch_pip wheel --no-deps --wheel-dir build/wheel/dist \
  -C build-dir=build/wheel -C "cmake.define.KVATTN_ISAS=$(setting KVATTN_TESTED_ISAS)" \
  -C "cmake.define.KVATTN_WERROR=$KVATTN_WERROR" .

test_package build/wheel/dist/*.whl "$@"
cp build/wheel/integrations/python/_core.pyi integrations/python/kvattn  # which git ignores
for folder in integrations/python bench/python bench/tune; do
  build/torch/bin/python -m mypy --no-error-summary "$folder"
done
