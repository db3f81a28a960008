#!/usr/bin/env bash
# Checks all code with clang-format, shellcheck, ruff, mypy and clang-tidy. Any warning fails.
set -euo pipefail
# shellcheck source=scripts/common.sh
source "$(dirname "$0")/common.sh"

install_missing "${all_packages[@]}" clang clang-format clang-tidy libomp-dev shellcheck \
  python3-venv libopenmpi-dev
install_ggml
cd "$root"
find include bench tests examples -name '*.[ch]pp' -exec clang-format --dry-run --Werror {} +
find .ci/run scripts tests -type f \( -name '*.sh' -o -name run \) -exec shellcheck -x {} +

if [[ ! -x build/python/bin/mypy ]]; then
  echo "kvattn: installing ruff and mypy in build/python" >&2
  python3 -m venv build/python
  build/python/bin/pip install --quiet --disable-pip-version-check ruff==0.17.8 mypy==2.5.0
fi
build/python/bin/ruff format --check --quiet tests
build/python/bin/ruff check --quiet tests
find tests -name '*.py' -exec build/python/bin/mypy --no-error-summary {} +

configure_preset lint
run-clang-tidy -quiet -j "$jobs" -p build/lint
if [[ $(uname -m) == x86_64 ]]; then
  # The kernels of each instruction set, whichever this machine has.
  printf '%s\n' haswell alderlake skylake-avx512 cascadelake |
    xargs -P "$jobs" -I{} clang-tidy --quiet -p build/lint --extra-arg=-march={} examples/decode.cpp
fi
echo "kvattn: lint passed"
