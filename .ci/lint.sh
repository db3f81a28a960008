#!/usr/bin/env bash
# Checks all code with clang-format, shellcheck, ruff, mypy and clang-tidy. Any warning fails.
# python.sh has the types that need torch's.
set -euo pipefail
# shellcheck source=.ci/common.sh
source "$(dirname "$0")/common.sh"

install_missing clang-format shellcheck python3-venv
install_linters
cd "$root"
find bench cmake examples include integrations src tests -name '*.[ch]pp' \
  -exec clang-format --dry-run --Werror {} +
find .ci/* integrations scripts tests -type f \( -name '*.sh' -o -name '*.in' -o -path '.ci/*' \) \
  -exec shellcheck -x {} +

build/python/bin/ruff format --check --quiet bench integrations tests
build/python/bin/ruff check --quiet bench integrations tests
# Each folder is a program of its own.
for folder in $(dirname bench/*/*.py tests/engine/*.py | sort -u); do
  [[ $folder == bench/python ]] || build/python/bin/mypy --no-error-summary "$folder"
done

exec .ci/tidy.sh
