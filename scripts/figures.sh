#!/usr/bin/env bash
# Measures every figure of docs/performance.md and the README's speeds on this CPU, and writes them
# into those pages. All arguments go to bench/figures/main.py.
set -euo pipefail
# shellcheck source=scripts/common.sh
source "$(dirname "$0")/common.sh"

install_peers_python
exec "$root/build/peers/venv/bin/python" -B "$root/bench/figures/main.py" "$@"
