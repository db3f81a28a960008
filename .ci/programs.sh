#!/usr/bin/env bash
# Tests llama.cpp, whisper.cpp, ollama and llama-cpp-python, and so four releases of ggml, with the
# library that scripts/ggml.sh builds for every CPU. All arguments go to pytest.
set -euo pipefail
# shellcheck source=.ci/common.sh
source "$(dirname "$0")/common.sh"

install_missing "${all_packages[@]}" espeak-ng sox qemu-user
install_ggml
# Each brings its own ggml, so they cannot share a folder.
install_llama
install_conda programs/whisper whisper.cpp=1.8.3
install_llama_python programs/llama-python
install_llama_rpc
"$root/scripts/download.sh" openai/whisper-tiny >/dev/null
build_targets test kvattn-tests-preload kvattn-plain-program strange_ggml
"$root/scripts/ggml.sh" true

cd "$root"
exec build/programs/llama-python/bin/python -B -m pytest tests/ggml/programs "$@"
