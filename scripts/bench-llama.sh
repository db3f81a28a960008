#!/usr/bin/env bash
# Compiles a current llama.cpp for this CPU, and times it with kvattn preloaded and without. All
# arguments go to bench/llama/main.py.
set -euo pipefail
# shellcheck source=scripts/common.sh
source "$(dirname "$0")/common.sh"

programs=$root/build/programs
install_llama_python programs/llama-python
if [[ $* != *--cases* || $* == *no-openmp* ]]; then
  install_llama_python programs/llama-python-without-openmp 'set(GGML_OPENMP OFF CACHE BOOL "")'
fi

# The preload takes the kernels that the benchmarks' build has for this CPU.
install_missing "${all_packages[@]}"
install_ggml
isa=$(best_isa)
configure_preset bench -DKVATTN_BUILD_GGML=ON "-DKVATTN_ISAS=$isa"
cmake --build "$root/build/bench" --parallel "$jobs" --target kvattn-ggml >&2

export PYTHONPYCACHEPREFIX=$root/build/pycache
exec "$programs/llama-python/bin/python" "$root/bench/llama/main.py" \
  --launcher "$root/build/bench/kvattn-ggml" --models "$programs/models" \
  --python-without-openmp "$programs/llama-python-without-openmp/bin/python" "$@"
