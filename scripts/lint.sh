#!/usr/bin/env bash
# Checks all code with clang-format, shellcheck and clang-tidy. Any warning fails.
set -euo pipefail
# shellcheck source=scripts/common.sh
source "$(dirname "$0")/common.sh"

install_missing "${all_packages[@]}" clang clang-format clang-tidy libomp-dev shellcheck
cd "$root"
find include bench tests examples -name '*.[ch]pp' -exec clang-format --dry-run --Werror {} +
find .ci/run scripts tests -type f \( -name '*.sh' -o -name run \) -exec shellcheck -x {} +

configure_preset lint
run-clang-tidy -quiet -j "$jobs" -p build/lint
if [[ $(uname -m) == x86_64 ]]; then
  # The kernels of each instruction set, whichever this machine has.
  printf '%s\n' haswell alderlake skylake-avx512 cascadelake |
    xargs -P "$jobs" -I{} clang-tidy --quiet -p build/lint --extra-arg=-march={} examples/decode.cpp
fi
echo "kvattn: lint passed"
