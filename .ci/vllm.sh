#!/usr/bin/env bash
# Tests the wheel's plug-in in vLLM. All arguments go to pytest.
set -euo pipefail
# shellcheck source=.ci/common.sh
source "$(dirname "$0")/common.sh"

install_vllm
"$root/scripts/download.sh" HuggingFaceTB/SmolLM2-135M-Instruct >/dev/null
cd "$root"
.ci/python.sh -k vllm # builds the wheel
vllm_pip install --force-reinstall --no-deps build/wheel/dist/*.whl

# Each of vLLM's many processes would compile its thousands of modules again.
unset PYTHONDONTWRITEBYTECODE
PYTHONPYCACHEPREFIX=$root/build/pycache exec build/vllm/bin/python -m pytest tests/vllm "$@"
