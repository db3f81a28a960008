#!/usr/bin/env bash
# Compiles a current llama.cpp for this CPU, and times it with kvattn preloaded and without. The first
# argument may name another program of bench/llama/: nodes, answers or server. All other arguments
# go to the program.
set -euo pipefail
# shellcheck source=scripts/common.sh
source "$(dirname "$0")/common.sh"

programs=$root/build/programs
program=main environment=llama-python
if [[ ${1:-} =~ ^(nodes|answers|server)$ ]]; then
  program=$1
  shift
fi
if [[ $program == server ]]; then
  environment=llama-server
  install_llama_server
else
  install_llama_python programs/llama-python
fi
if [[ $program == main && ($* != *--cases* || $* == *no-openmp*) ]]; then
  install_llama_python programs/llama-python-without-openmp 'set(GGML_OPENMP OFF CACHE BOOL "")'
fi

# The preload takes the kernels that the benchmarks' build has for this CPU.
install_missing "${all_packages[@]}"
install_ggml
isa=$(best_isa)
configure_preset bench -DKVATTN_BUILD_GGML=ON "-DKVATTN_ISAS=$isa"
cmake --build "$root/build/bench" --parallel "$jobs" --target kvattn-ggml >&2

export PYTHONPYCACHEPREFIX=$root/build/pycache
launcher=$root/build/bench/kvattn-ggml
python=("$programs/$environment/bin/python" "$root/bench/llama/$program.py")
case $program in
  main)
    exec "${python[@]}" --launcher "$launcher" --models "$programs/models" \
      --python-without-openmp "$programs/llama-python-without-openmp/bin/python" "$@"
    ;;
  nodes) KVATTN_GGML_LOG=${KVATTN_GGML_LOG:-quiet} exec "$launcher" "${python[@]}" "$@" ;;
  *)
    checkpoint=$("$root/scripts/download.sh" HuggingFaceTB/SmolLM2-135M-Instruct)
    exec "${python[@]}" --launcher "$launcher" --checkpoint "$checkpoint" "$@"
    ;;
esac
