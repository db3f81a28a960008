#!/usr/bin/env bash
# Compiles a current llama.cpp for this CPU, with OpenMP and without, and times it with kvattn
# preloaded and without. All arguments go to bench/llama/main.py.
set -euo pipefail
# shellcheck source=scripts/common.sh
source "$(dirname "$0")/common.sh"

programs=$root/build/programs
install_llama_python programs/llama-python
install_llama_python programs/llama-python-without-openmp 'set(GGML_OPENMP OFF CACHE BOOL "")'
"$root/scripts/ggml.sh" true
exec "$programs/llama-python/bin/python" -B "$root/bench/llama/main.py" \
  --launcher "$root/build/preload/kvattn-ggml" --models "$programs/models" \
  --python-without-openmp "$programs/llama-python-without-openmp/bin/python" "$@"
