#!/usr/bin/env bash
# Builds the release's files, and tries each as a new user would: outside the checkout, in a folder
# with a space in its name, and with no compiler on the path. All arguments go to pytest.
set -euo pipefail
shopt -s inherit_errexit
# shellcheck source=.ci/common.sh
source "$(dirname "$0")/common.sh"
# shellcheck source=scripts/release/build.sh
source "$root/scripts/release/build.sh"
# shellcheck source=.ci/release-trials.sh
source "$root/.ci/release-trials.sh"

"$root/scripts/release.sh"
refuse_lines 'the compilers warned' grep -h 'warning:' "$sources"/build/release-{windows,macos}-*/log
try_release
try_ggml_script
install_torch
test_package "$dist"/*-abi3-*.whl "$@"
echo "kvattn: the release's files work"
