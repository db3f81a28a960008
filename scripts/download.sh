#!/usr/bin/env bash
# Downloads a Hugging Face model into build/models, unless it is there, and prints its folder.
set -euo pipefail
# shellcheck source=scripts/common.sh
source "$(dirname "$0")/common.sh"

name=${1:-HuggingFaceTB/SmolLM2-135M-Instruct}
if [[ ! $name =~ ^[[:alnum:]][[:alnum:]._-]*/[[:alnum:]][[:alnum:]._-]*$ ]]; then
  echo "kvattn: '$name' is neither a folder nor a model's name, such as Qwen/Qwen2.5-0.5B" >&2
  exit 1
fi
folder=$root/build/models/$name
for file in config.json tokenizer.json model.safetensors; do
  [[ -f $folder/$file ]] && continue
  install_missing curl ca-certificates
  echo "kvattn: downloading $file of $name" >&2
  if ! curl --silent --show-error --fail --location --retry 3 --connect-timeout 30 --create-dirs \
    --output "$folder/$file.part" "${HF_ENDPOINT:-https://huggingface.co}/$name/resolve/main/$file"; then
    echo "kvattn: cannot download $file of $name" >&2
    exit 1
  fi
  mv "$folder/$file.part" "$folder/$file"
done
echo "$folder"
