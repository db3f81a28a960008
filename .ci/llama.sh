#!/usr/bin/env bash
# Tests llama.cpp's own programs and ollama on SmolLM2, with the test build's library. All arguments
# go to pytest.
set -euo pipefail
# shellcheck source=.ci/common.sh
source "$(dirname "$0")/common.sh"

install_missing "${all_packages[@]}" python3-venv
install_ggml
install_llama
install_python programs/converter "${gguf_packages[@]}"
build_targets test kvattn-ggml kvattn-plain-program strange_ggml

cd "$root"
KVATTN_LAUNCHER=$root/build/test/kvattn-ggml exec build/programs/converter/bin/python -B -m pytest \
  tests/ggml/programs/test_{hooks,llama,ollama,server}.py "$@"
