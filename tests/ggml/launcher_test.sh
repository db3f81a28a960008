#!/usr/bin/env bash
# Takes kvattn-ggml and the tests of nodes. Checks what a command keeps under the launcher, what the
# preloaded library says, and each variable of the environment that docs/llama-cpp.md lists.
set -euo pipefail
launcher=$1 nodes=$2
project=$(realpath "$(dirname "$0")/../..")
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
[[ $("$launcher" --file) -ef ${launcher%/*}/libggml-cpu-kvattn.so ]]

mkdir 'a folder'
cp "$launcher" "${launcher%/*}/libkvattn-ggml.so" 'a folder'
ln -s 'a folder/kvattn-ggml' link
taken="kvattn: took over flash attention: 8 query / 2 KV heads, f16 keys of 64$rest"
expect "$taken" ./link "$nodes" --gtest_filter=Taken.AWindow
expect "$taken" env KVATTN_GGML_LOG=summary "$launcher" "$nodes" --gtest_filter=Taken.AWindow
expect "kvattn: KVATTN_GGML_LOG is 'all'; it must be$rest.$taken" \
  env KVATTN_GGML_LOG=all "$launcher" "$nodes" --gtest_filter=Taken.AWindow
expect '' env KVATTN_GGML_LOG=quiet "$launcher" "$nodes" --gtest_filter=Taken.AWindow
expect "$taken.*q8_0.*q4_0.*took over 6 nodes in all, and left 0 to ggml" \
  env KVATTN_GGML_LOG=detail "$launcher" "$nodes" --gtest_filter=Taken.AWindow
expect "kvattn: took over nothing: $rest" "$launcher" "$nodes" --gtest_filter=Left.OtherTypes
expect "$taken.kvattn: left some attention to ggml: ${rest}ALiBi$rest" \
  "$launcher" "$nodes" --gtest_filter=Taken.AWindow:Left.Alibi --gtest_repeat=2
with_indexer() {
  (cd "${launcher%/*}" && LD_PRELOAD=./libkvattn-ggml.so:./tests/ggml/libnewer_ggml.so "$nodes" "$@")
}
indexer="kvattn: took over the indexer: 32 heads, f16 keys of 128$rest"
expect "$taken.$indexer.kvattn: left the indexer to ggml: ${rest}q4_K${rest}pass -ctk$rest" \
  with_indexer '--gtest_filter=Graphs.MayFeed*:Indexer.Is*' --gtest_repeat=2
expect "$indexer.kvattn: left some attention to ggml: ${rest}ALiBi$rest" \
  with_indexer '--gtest_filter=Indexer.IsAsItWas*:Left.Alibi'
expect "kvattn: took over nothing: the environment's KVATTN_ISA$rest" \
  env KVATTN_ISA=best "$launcher" "$nodes" --gtest_filter=Left.Alibi
expect "kvattn: took over nothing: kvattn has no vector kernels$rest" \
  env KVATTN_ISA=generic "$launcher" "$nodes" --gtest_filter=Taken.RoundsOnlyIfAsked
for prefetch in automatic l1 l2 none; do
  expect "$taken" env "KVATTN_PREFETCH=$prefetch" "$launcher" "$nodes" \
    --gtest_filter=Taken.RoundsOnlyIfAsked
done
expect "kvattn: took over nothing: the environment's KVATTN_PREFETCH$rest" \
  env KVATTN_PREFETCH=l3 "$launcher" "$nodes" --gtest_filter=Left.Alibi
expect "kvattn: took over nothing: KVATTN_GGML_ARITHMETIC is 'loose'; it must be$rest" \
  env KVATTN_GGML_ARITHMETIC=loose "$launcher" "$nodes" --gtest_filter=Taken.AWindow
KVATTN_GGML_ARITHMETIC=fast "$launcher" "$nodes" --gtest_filter=Taken.RoundsOnlyIfAsked
KVATTN_GGML_ARITHMETIC=relaxed "$launcher" "$nodes" --gtest_filter=Taken.RoundsOnlyIfAsked
for share in '' 0 0.0 0.15 15e-2; do
  KVATTN_GGML_SAMPLE_BELOW=$share "$launcher" "$nodes" '--gtest_filter=Sampled.*'
done
for share in 0.008 .5 1; do
  expect "$taken.kvattn: samples values below 0?$share of the weight$rest" \
    env "KVATTN_GGML_SAMPLE_BELOW=$share" "$launcher" "$nodes" --gtest_filter=Taken.AWindow
done
for share in on . -0.1 1.5 0,008 0.0.8 nan; do
  expect "kvattn: took over nothing: KVATTN_GGML_SAMPLE_BELOW is '$share'; it must be$rest" \
    env "KVATTN_GGML_SAMPLE_BELOW=$share" "$launcher" "$nodes" --gtest_filter=Left.Alibi
done

# KVATTN_GGML_DIR, in a copy of the project. Its build tools only print their arguments, and its
# launcher is already there.
mkdir -p project/{build/preload,cmake,include,integrations/ggml,src} tools \
  installed/include checkout/ggml/include
cp -r "$project"/{CMakeLists.txt,scripts} project
cp "$launcher" "${launcher%/*}"/lib{kvattn-ggml,ggml-cpu-kvattn}.so project/build/preload
touch {installed,checkout/ggml}/include/ggml-cpu.h
for tool in apt-get cmake dpkg-query sudo; do
  printf '#!/bin/sh\necho %s "$@" >&2\n' "$tool" >"tools/$tool"
done
chmod +x tools/*
with_headers() { PATH=$PWD/tools:$PATH KVATTN_GGML_DIR=$1 project/scripts/ggml.sh true; }
expect ".*KVATTN_GGML_DIR is 'tools', which has no$rest" with_headers tools
expect ".*cmake $rest-DKVATTN_GGML_DIR=$rest/installed.*" with_headers installed
expect '' with_headers installed
expect ".*cmake $rest-DKVATTN_GGML_DIR=$rest/checkout.*" with_headers checkout

[[ $(project/scripts/ggml.sh --file linux) -ef project/build/preload/libggml-cpu-kvattn.so ]]
expect "kvattn: --file takes one of$rest" project/scripts/ggml.sh --file
