#!/usr/bin/env bash
# Packs the test build, and builds an engine outside the tree: on that archive, and on the last
# commit through FetchContent. The first is a Debug build that dispatches, and on x86 it also runs
# on emulated older CPUs.
set -euo pipefail
# shellcheck source=.ci/common.sh
source "$(dirname "$0")/common.sh"

install_missing "${all_packages[@]}" git pkg-config qemu-user
install_ggml
build_preset test
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"
cpack --config "$root/build/test/CPackConfig.cmake" -B packed >/dev/null
mkdir moved
tar -xf packed/kvattn-*.tar.gz -C moved --strip-components=1
cp -r "$root/tests/consumer" engine
examples=$work/moved/share/doc/kvattn/examples

moved/bin/kvattn-tune --heads 2 --head-dim 32 --tokens 40 --hot --formats u8 --layouts tiled >/dev/null
passes Taken.Sinks moved/bin/kvattn-ggml "$root/build/test/kvattn-tests-preload"
ls moved/lib*/kvattn/libggml-cpu-kvattn.so >/dev/null
read -ra flags < <(PKG_CONFIG_PATH=moved/share/pkgconfig pkg-config --cflags kvattn)
c++ -std=c++20 -fopenmp "${flags[@]}" -fsyntax-only "$examples/decode.cpp"

# build_engine FOLDER OPTION...
build_engine() {
  cmake -S engine -B "$1" --log-level=WARNING "-DKVATTN_EXAMPLES=$examples" "${@:2}" >/dev/null
  cmake --build "$1" --parallel "$jobs" >/dev/null
  "$1/decode"
  passes '-*Windows*:*Harsh*' "$1/tests/conformance"
}

fails() { ! "$@"; }

build_engine fetched "-DKVATTN_GIT=file://$root" "-DKVATTN_COMMIT=$(git -C "$root" rev-parse HEAD)"

isas='neon;neon_dotprod'
# The newest comes first, so that the linker would prefer its copy of any function that they share.
[[ $(uname -m) != x86_64 ]] || isas='avx512_bf16;avx2;generic'
build_engine installed "-DCMAKE_PREFIX_PATH=$work/moved" -DCMAKE_BUILD_TYPE=Debug "-DENGINE_ISAS=$isas"
expect "KVATTN_ISA is 'fastest'; it must be one of" fails env KVATTN_ISA=fastest installed/decode
if [[ $(uname -m) == x86_64 ]]; then
  decoded='kernels, 1016 tokens, first output 1.000'
  expect "generic $decoded" qemu-x86_64 -cpu Nehalem installed/decode
  expect "avx2 $decoded" qemu-x86_64 -cpu Haswell installed/decode
  expect "avx2 $decoded" env KVATTN_ISA=avx512 qemu-x86_64 -cpu Haswell installed/decode
  expect "generic $decoded" qemu-x86_64 -cpu Haswell,-xsave installed/decode
fi
echo "kvattn: the package works"
