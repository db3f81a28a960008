#!/usr/bin/env bash
# Installs ggml, PyTorch, ONNX Runtime and OpenVINO in build/peers, and times kvattn against them.
# All arguments go to bench/peers/main.py.
set -euo pipefail
# shellcheck source=scripts/common.sh
source "$(dirname "$0")/common.sh"

sources=$root/bench/peers
peers=$root/build/peers

# Runs an installer on the folder NAME, unless it has already installed these very packages there.
install_once() {
  local installer=$1 folder=$peers/$2
  shift 2
  [[ -f $folder/installed && $(<"$folder/installed") == "$*" ]] && return
  echo "kvattn: installing in $folder: $*" >&2
  rm -rf "$folder"
  "$installer" "$folder" "$@" >&2
  echo "$*" >"$folder/installed"
}

from_pypi() {
  python3 -m venv "$1"
  "$1/bin/pip" install --quiet --disable-pip-version-check "${@:2}"
}

from_conda_forge() {
  micromamba create --yes --override-channels --channel conda-forge --prefix "$@"
}

# Builds a side's library, if it is older than its sources or than the folder of its headers.
build_side() {
  local source=$sources/side_$1.cpp library=$peers/side_$1.so headers=$2
  shift 2
  [[ -f $library && -z $(find "$source" "$sources/native.hpp" "$headers" -newer "$library") ]] &&
    return
  echo "kvattn: building $library" >&2
  "${CXX:-g++}" -std=c++20 -O2 -shared -fPIC -I"$headers" "$@" "$source" -o "$library"
}

install_missing g++ libxsimd-dev python3-venv
mkdir -p "$peers"
mapfile -t requirements < <(grep '^[a-z]' "$sources/requirements.txt")
install_once from_pypi venv --no-deps "${requirements[@]}"
main=("$peers/venv/bin/python" -B "$sources/main.py" "$@")
[[ " $* " =~ \ (-h|--help)\  ]] && exec "${main[@]}"

if command -v micromamba >/dev/null; then
  # PyPI's torch does not load without gigabytes of CUDA libraries.
  install_once from_conda_forge torch numpy 'pytorch-cpu=2.14.1'
  # llama.cpp has the headers, but is built without AVX; ollama has a library for each CPU.
  install_once from_conda_forge ggml --no-deps 'llama.cpp=9222=cpu*' 'ollama=0.24.0=cpu*'
  build_side ggml "$peers/ggml/include"
else
  echo "kvattn: micromamba is missing, so ggml cannot be installed, and torch comes with CUDA." >&2
  echo "kvattn: to get it, follow 'Micromamba Installation' in the Mamba documentation." >&2
  [[ -f $peers/torch/installed ]] || install_once from_pypi torch numpy torch==2.16.0
fi
# The last two flags let calls within the library be inlined and direct, as they are in a program.
build_side kvattn "$root/include" -march=native -fopenmp -fno-semantic-interposition -Wl,-Bsymbolic

KVATTN_REVISION=$(git -C "$root" describe --always --dirty 2>/dev/null || echo unknown)
export KVATTN_REVISION
exec "${main[@]}"
