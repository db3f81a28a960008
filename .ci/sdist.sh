#!/usr/bin/env bash
# Builds the Python package's sdist, and from that a wheel with every instruction set, and tests it.
# All arguments go to pytest.
set -euo pipefail
# shellcheck source=.ci/common.sh
source "$(dirname "$0")/common.sh"

install_missing g++ make cmake libxsimd-dev
install_torch
torch_pip install --no-compile build==1.6.1
cd "$root"
rm -rf build/sdist
CMAKE_BUILD_PARALLEL_LEVEL=$jobs build/torch/bin/python -m build --outdir build/sdist . >&2
test_package build/sdist/*.whl "$@"

if [[ $(uname -m) == x86_64 ]]; then
  expect '^generic$' env KVATTN_ISA=generic build/alone/bin/python -I -c \
    'import kvattn; print(kvattn.isa())'
fi
