#!/usr/bin/env bash
# Takes the tuner, then a compiler and its flags. Uses the tuner as a user does: its advice must
# compile, and a mistake must end it with a message and leave no file.
set -euo pipefail
tuner=$1
folder=$(mktemp -d)
trap 'rm -rf "$folder"' EXIT
cd "$folder"

"$tuner" --heads 2 --head-dim 6 --tokens 40 --hot --formats u8 --json out.json --svg out.svg >table
grep -q '"recommended"' out.json
grep -q '"prefill"' out.json
grep -q '</svg>' out.svg
grep -q '"prompt relaxed": [0-9]' out.json
grep -Eq '^(No set clearly beats the default|The default, .* is not the fastest|The timing was too noisy)' table
if grep FAILED table; then exit 1; fi
{
  echo '#include <kvattn/kvattn.hpp>'
  grep -m4 '^using ' table
  echo 'kvattn::DenseCache<PrefillKeys, PrefillValues>* prefill;'
  echo 'kvattn::DenseCache<Keys, Values>* cache;'
} >engine.cpp
"${@:2}" -fsyntax-only engine.cpp

echo '{"num_attention_heads": 2, "kv_lora_rank": 32, "qk_rope_head_dim": 16, "sliding_window": 16,
       "layer_types": ["sliding_attention", "full_attention"]}' >config.json
"$tuner" --skip-sets --config config.json --tokens 40 --hot --formats f16 >table
{
  echo '#include <kvattn/kvattn.hpp>'
  sed -n '/^namespace/,/^}/p' table
  echo 'kvattn::PagedCache<window_layers::Keys, window_layers::Values>* window;'
  echo 'kvattn::DenseCache<mla_layers::PrefillKeys, mla_layers::PrefillValues>* prefill;'
} >engine.cpp
"${@:2}" -fsyntax-only engine.cpp

# Each model's lines for a ModelCache must compile too, and be few.
echo '{"num_attention_heads": 2, "head_dim": 32, "sliding_window": 16, "sliding_window_pattern": 3,
       "num_hidden_layers": 62, "num_kv_shared_layers": 20}' >shared.json
echo '{"num_attention_heads": 2, "head_dim": 32, "num_hidden_layers": 8, "model_type": "jamba",
       "num_key_value_heads": 1, "mamba_expand": 2, "mamba_d_state": 16, "mamba_d_conv": 4}' >jamba.json
echo '{"num_attention_heads": 2, "head_dim": 32, "attention_chunk_size": 32,
       "layer_types": ["hybrid", "mlp", "chunked_attention", "mamba"]}' >unknown_state.json
configs=$(dirname "$0")/../../examples/configs
printf '#include <%s>\n' kvattn/kvattn.hpp vector >engine.cpp
number=0
for config in "$configs"/*.json shared.json jamba.json unknown_state.json; do
  "$tuner" --skip-sets --config "$config" --tokens 8 --hot --threads 1 --formats u8 --layouts 1203 \
    --json out.json >table
  grep -q '"code": "// .*make_model_cache' out.json
  sed -n "/^\/\/ The whole model's cache/,\$p" table >lines
  (($(wc -l <lines) < 30))
  {
    echo "namespace model_$((++number)) {"
    cat lines
    echo 'kvattn::ModelCache cache = make_model_cache(); }'
  } >>engine.cpp
done

# So must a sparse model's, with the lines of each kind. Timing it checks its results.
echo '{"model_type": "deepseek_v4", "num_hidden_layers": 4, "num_attention_heads": 4,
       "head_dim": 32, "sliding_window": 16, "index_head_dim": 32, "index_topk": 16}' >v4.json
echo '{"model_type": "kolibri1_1", "num_hidden_layers": 10, "num_attention_heads": 4,
       "head_dim": 32, "num_key_value_heads": 2, "index_num_heads": 2, "index_topk": 16,
       "index_pool_size": 64, "index_num_local_tokens": 4, "sliding_window": 16}' >two_stages.json
echo '{"model_type": "minimax_m3_vl_text", "layer_types": ["indexed_attention"], "head_dim": 32,
       "index_block_size": 16, "index_topk_blocks": 3}' >blocks.json
echo '{"model_type": "qwen4_text", "num_hidden_layers": 4, "head_dim": 32, "indexer_head_dim": 32,
       "indexer_budget": 16}' >pools.json
for config in v4.json two_stages.json blocks.json pools.json; do
  "$tuner" --skip-sets --config "$config" --tokens 300 --batch 2 --hot --threads 1 --formats u8 \
    --layouts 0213 >table
  grep -q 'of it, indexers' table
  [[ $config == blocks.json ]] || grep -q ' B/key ' table
  {
    echo "namespace model_$((++number)) {"
    sed -n -e '/^namespace/,/^}/p' -e "/^\/\/ The whole model's cache/,\$p" table
    echo 'kvattn::DenseCache<index_layers::Keys, index_layers::Values>* index; }'
  } >>engine.cpp
done
"${@:2}" -fsyntax-only engine.cpp

if "$tuner" --json new.json --svg missing/out.svg 2>message; then exit 1; fi
grep -q 'cannot write missing/out.svg' message
[[ ! -e new.json ]]
