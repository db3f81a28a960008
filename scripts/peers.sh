#!/usr/bin/env bash
# Installs ggml, PyTorch, ONNX Runtime and OpenVINO in build/, and times kvattn against them.
# All arguments go to bench/peers/main.py.
set -euo pipefail
# shellcheck source=scripts/common.sh
source "$(dirname "$0")/common.sh"

sources=$root/bench/peers
peers=$root/build/peers

install_missing g++ libxsimd-dev
install_peers_python
main=("$peers/venv/bin/python" -B "$sources/main.py")
[[ " $* " =~ \ (-h|--help)\  ]] && exec "${main[@]}" --help

# It does not load without its dependencies, which are gigabytes of CUDA libraries.
install_python peers/torch numpy torch==2.16.0
install_llama_python programs/llama-python
ggml=$("$root/build/programs/llama-python/bin/python" -c 'import importlib.metadata as m, sysconfig
print("ggml@of llama-cpp-python", m.version("llama-cpp-python") + "=" + sysconfig.get_path("platlib"))')

# kvattn's side is built again whenever the text of its sources differs.
side=$peers/side_kvattn.so
digest=$(find "$root/include" "$sources"/{side_kvattn.cpp,native.hpp} -type f -print0 | sort -z |
  xargs -0 cat | sha256sum)
if [[ ! -f $side || ! -f $side.digest || $(<"$side.digest") != "$digest" ]]; then
  echo "kvattn: building $side" >&2
  # The last two flags let calls within the library be inlined and direct, as they are in a program.
  "${CXX:-g++}" -std=c++20 -O2 -shared -fPIC -I"$root/include" "$sources/side_kvattn.cpp" \
    -o "$side" -march=native -fopenmp -fno-semantic-interposition -Wl,-Bsymbolic
  echo "$digest" >"$side.digest"
fi

KVATTN_REVISION=$(git -C "$root" describe --always --dirty 2>/dev/null || echo unknown)
export KVATTN_REVISION
exec "${main[@]}" --ggml "$ggml" "$@"
