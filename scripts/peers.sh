#!/usr/bin/env bash
# Installs ggml, PyTorch, ONNX Runtime and OpenVINO in build/, and times kvattn against them.
# All arguments go to bench/peers/main.py.
set -euo pipefail
# shellcheck source=scripts/common.sh
source "$(dirname "$0")/common.sh"

sources=$root/bench/peers
peers=$root/build/peers

# Builds a side's library, if it is older than its sources or than the folder of its headers.
build_side() {
  local source=$sources/side_$1.cpp library=$peers/side_$1.so headers=$2
  shift 2
  [[ -f $library && -z $(find "$source" "$sources/native.hpp" "$headers" -newer "$library") ]] &&
    return
  echo "kvattn: building $library" >&2
  "${CXX:-g++}" -std=c++20 -O2 -shared -fPIC -I"$headers" "$source" "$@" -o "$library"
}

install_missing g++ libxsimd-dev python3-venv
mkdir -p "$peers"
mapfile -t requirements < <(grep '^[a-z]' "$sources/requirements.txt")
install_python peers/venv --no-deps "${requirements[@]}"
main=("$peers/venv/bin/python" -B "$sources/main.py" "$@")
[[ " $* " =~ \ (-h|--help)\  ]] && exec "${main[@]}"

# It does not load without its dependencies, which are gigabytes of CUDA libraries.
install_python peers/torch numpy torch==2.16.0
install_llama_python programs/llama-python
llama_python=$root/build/programs/llama-python/bin/python
site=$("$llama_python" -c 'import sysconfig; print(sysconfig.get_path("platlib"))')
build_side ggml "$site/include" -L"$site/llama_cpp/lib" -Wl,-rpath,"$site/llama_cpp/lib" \
  -lggml-cpu -lggml-base
KVATTN_GGML_RELEASE="of llama-cpp-python $("$llama_python" -c \
  'import importlib.metadata as m; print(m.version("llama-cpp-python"))')"
# The last two flags let calls within the library be inlined and direct, as they are in a program.
build_side kvattn "$root/include" -march=native -fopenmp -fno-semantic-interposition -Wl,-Bsymbolic

KVATTN_REVISION=$(git -C "$root" describe --always --dirty 2>/dev/null || echo unknown)
export KVATTN_REVISION KVATTN_GGML_RELEASE
exec "${main[@]}"
