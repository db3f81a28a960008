#!/usr/bin/env bash
# Checks all code with clang-format, shellcheck, ruff, mypy and clang-tidy. Any warning fails.
# python.sh has the types that need torch's.
set -euo pipefail
# shellcheck source=.ci/common.sh
source "$(dirname "$0")/common.sh"

install_missing clang-format shellcheck python3-venv
install_linters
cd "$root"
folders=(.ci bench cmake docs examples include integrations scripts src tests)
find "${folders[@]}" \( -name '*.[ch]pp' -o -name '*.[ch]' \) \
  -exec clang-format --dry-run --Werror {} +
find "${folders[@]}" -type f \( -name '*.sh' -o -name kvattn-ggml.in \) \
  -exec shellcheck -x .ci/{run,full} {} +

mapfile -t python < <(find "${folders[@]}" -name '*.py')
build/python/bin/ruff format --check --quiet "${python[@]}"
build/python/bin/ruff check --quiet "${python[@]}"
# Each folder is a program of its own.
for folder in $(dirname bench/*/*.py tests/engine/*.py | sort -u); do
  [[ $folder == bench/python || $folder == bench/tune ]] || build/python/bin/mypy --no-error-summary "$folder"
done

exec .ci/tidy.sh --brief
