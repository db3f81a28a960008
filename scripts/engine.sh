#!/usr/bin/env bash
# Downloads a model, builds the example engine and runs it. All arguments go to the engine, and
# --model may also be the name of a model on Hugging Face.
set -euo pipefail
# shellcheck source=scripts/common.sh
source "$(dirname "$0")/common.sh"

model=
flags=()
while (($#)); do
  case $1 in
    --model) model=${2:?needs a folder or a name after --model} && shift ;;
    --model=*) model=${1#*=} ;;
    -h | --help) model=. && flags+=("$1") ;;
    *) flags+=("$1") ;;
  esac
  shift
done

[[ -d $model ]] || model=$("$root/scripts/download.sh" "$model")
install_missing "${engine_packages[@]}"
build_preset engine
exec "$root/build/engine/kvattn-engine" --model "$model" "${flags[@]}"
