#!/usr/bin/env bash
# Measures what llama.cpp's own q4_0 cache does to SmolLM2-135M's answers, in stock llama.cpp, and
# then runs the example engine on the same tokens. All arguments go to the engine. Both programs
# have the same float32 weights, and each is compared with its own f32 cache. llama-perplexity
# scores only each window's second half, so compare it with the engine's second table.
set -euo pipefail
# shellcheck source=scripts/common.sh
source "$(dirname "$0")/../../scripts/common.sh"

install_missing golang-src python3-venv
install_conda programs/llama "$conda_llama"
install_python programs/converter "${gguf_packages[@]}"
text=/usr/share/go/src/testdata/Isaac.Newton-Opticks.txt
model=$("$root/scripts/download.sh")
scratch=$(mktemp -d "$root/build/quality.XXXXXX") # for a gigabyte of weights and logits
trap 'rm -r "$scratch"' EXIT

PYTHONPATH=$root/bench/llama \
  "$root/build/programs/converter/bin/python" -B -c '
import sys
from pathlib import Path
from convert_llama import convert_llama
convert_llama(*map(Path, sys.argv[1:]))' "$model" "$scratch/model.gguf"

perplexity() {
  "$root/build/programs/llama/bin/llama-perplexity" --model "$scratch/model.gguf" --file "$text" \
    --no-escape --ctx-size 2048 --chunks 4 --threads "${OMP_NUM_THREADS:-$jobs}" \
    --kl-divergence-base "$scratch/logits" "$@"
}
# Flash attention would round an f32 cache to f16. Quantized values need it.
perplexity -ctk f32 -ctv f32 --flash-attn off
perplexity -ctk q4_0 -ctv q4_0 --flash-attn on --kl-divergence

"$root/scripts/engine.sh" --quality "$text" \
  --cache kv_cache_precision=compact4 --cache kv_cache_precision=compact3 "$@"
