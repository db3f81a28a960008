#!/usr/bin/env bash
# Measures sampled values at a share of 0.008, in F16 and U8<32>, for docs/sampling.md. The first
# argument is the task. The others go to the engine, such as --model or a further --sample-below.
# The prose is Newton's Opticks, and the code is this project's include/kvattn/attention at 0ea7bdc.
set -euo pipefail
# shellcheck source=scripts/common.sh
source "$(dirname "$0")/../../scripts/common.sh"

text=/usr/share/go/src/testdata/Isaac.Newton-Opticks.txt
task=(--task "${1:-}")
case ${1:-} in
  prose) task=() ;;
  code)
    task=()
    text=$root/build/sampled-code.txt
    mkdir -p "$root/build"
    git -C "$root" archive 0ea7bdc include/kvattn/attention | tar -xOf - >"$text"
    ;;
  needles | words) ;;
  generation) task+=(--steps 1000) ;;
  *) echo "usage: $0 prose|code|needles|words|generation [ENGINE-FLAG...]" >&2 && exit 2 ;;
esac
[[ $1 == code ]] || install_missing golang-src

"$root/scripts/engine.sh" --sampling "$text" "${task[@]}" --threads 2 --sample-below 0.008 \
  --cache kv_cache_precision=f16 --cache 'kv_cache_precision=u8; key_cache_group_size=32' "${@:2}"
