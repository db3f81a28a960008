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
{
  echo '#include <kvattn/kvattn.hpp>'
  grep -m4 '^using ' table
  echo 'kvattn::DenseCache<PrefillKeys, PrefillValues>* prefill;'
  echo 'kvattn::DenseCache<Keys, Values>* cache;'
} >engine.cpp
"${@:2}" -fsyntax-only engine.cpp

echo '{"num_attention_heads": 2, "kv_lora_rank": 32, "qk_rope_head_dim": 16, "sliding_window": 16,
       "layer_types": ["sliding_attention", "full_attention"]}' >config.json
"$tuner" --config config.json --tokens 40 --hot --formats f16 >table
{
  echo '#include <kvattn/kvattn.hpp>'
  sed -n '/^namespace/,/^}/p' table
  echo 'kvattn::PagedCache<window_layers::Keys, window_layers::Values>* window;'
  echo 'kvattn::DenseCache<mla_layers::PrefillKeys, mla_layers::PrefillValues>* prefill;'
} >engine.cpp
"${@:2}" -fsyntax-only engine.cpp

if "$tuner" --json new.json --svg missing/out.svg 2>message; then exit 1; fi
grep -q 'cannot write missing/out.svg' message
[[ ! -e new.json ]]
