#!/usr/bin/env bash
# Takes kvattn-ggml, the tests of nodes, and a library that disguises ggml. Checks what a command
# keeps under the launcher, and what the preloaded library says.
set -euo pipefail
launcher=$1 nodes=$2 strange=$3
folder=$(mktemp -d)
trap 'rm -rf "$folder"' EXIT
cd "$folder"

# expect PATTERN COMMAND...: all of the command's standard error must match.
expect() {
  local said
  said=$("${@:2}" 2>&1 >/dev/null) || true
  [[ $said =~ ^$1$ ]] || { echo "expected '$1' from ${*:2}, got: $said" >&2 && exit 1; }
}
rest=$'[^\n]*'

# shellcheck disable=SC2016 # the inner shell expands them
show='printf "%s|" "$PWD" "$@" "${LD_PRELOAD%%:*}" "$(cat)"; exit 7'
status=0
printed=$(echo input | LD_PRELOAD=libm.so.6 "$launcher" sh -c "$show" - 'a  b' '' '*') || status=$?
[[ $status == 7 && $printed == "$PWD|a  b||*|libm.so.6|input|" ]]
expect '' "$launcher" ls

mkdir 'a folder'
cp "$launcher" "${launcher%/*}/libkvattn-ggml.so" 'a folder'
ln -s 'a folder/kvattn-ggml' link
taken="kvattn: took over flash attention: 8 query / 2 KV heads, f16 keys of 64$rest"
expect "$taken" ./link "$nodes" --gtest_filter=Taken.AWindow
expect '' env KVATTN_GGML_LOG=quiet "$launcher" "$nodes" --gtest_filter=Taken.AWindow
expect "$taken.*q8_0.*q4_0.*took over 6 nodes in all, and left 0 to ggml" \
  env KVATTN_GGML_LOG=detail "$launcher" "$nodes" --gtest_filter=Taken.AWindow
expect "kvattn: took over nothing: ${rest}pass -ctk$rest" \
  "$launcher" "$nodes" --gtest_filter=Left.OtherTypes
expect "kvattn: took over nothing: the environment's KVATTN_ISA$rest" \
  env KVATTN_ISA=best "$launcher" "$nodes" --gtest_filter=Left.Alibi
expect "kvattn: took over nothing: KVATTN_GGML_ARITHMETIC is 'loose'; it must be$rest" \
  env KVATTN_GGML_ARITHMETIC=loose "$launcher" "$nodes" --gtest_filter=Taken.AWindow
KVATTN_GGML_ARITHMETIC=relaxed "$launcher" "$nodes" --gtest_filter=Taken.RoundsOnlyIfAsked
expect "kvattn: took over nothing: this ggml is not understood$rest" \
  env "LD_PRELOAD=${launcher%/*}/libkvattn-ggml.so:$strange" "$nodes" --gtest_filter=Left.*
