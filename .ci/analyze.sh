#!/usr/bin/env bash
# Runs clang's analyzer with all of its usual steps, of which lint.sh gives it a third.
set -euo pipefail
# shellcheck source=.ci/common.sh
source "$(dirname "$0")/common.sh"

exec "$root/.ci/tidy.sh" --analyzer
