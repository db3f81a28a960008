# shellcheck shell=bash
# What the project's checks share, beyond what the users' scripts do.

# shellcheck source=scripts/common.sh
source "$(dirname "${BASH_SOURCE[0]}")/../scripts/common.sh"

export KVATTN_WERROR=${KVATTN_WERROR:-ON} KVATTN_TEST_ISAS=${KVATTN_TEST_ISAS:-all}
export OMP_WAIT_POLICY=passive  # spinning threads would take the cores from other checks
if [[ -z ${KVATTN_ONNX_CASES:-} && -d $root/../shared/onnx-attention ]]; then
  export KVATTN_ONNX_CASES=$root/../shared/onnx-attention
fi

# check SCRIPT...: runs those in turn, and says what each took.
check() {
  local script TIMEFORMAT
  for script in "$@"; do
    TIMEFORMAT="kvattn: $script took %0R s, with %0U s of user and %0S s of system time"
    time "$script" || { echo "kvattn: $script failed" >&2 && exit 1; }
  done
}

# side_by_side 'SCRIPT...' 'SCRIPT...': checks both lists at once, as each leaves a core idle at
# times. The second's output follows the first's.
side_by_side() (
  read -ra first <<<"$1"
  read -ra second <<<"$2"
  log=$(mktemp)
  set -m  # the second is a process group, which can be stopped as a whole
  check "${second[@]}" >"$log" 2>&1 </dev/null &
  beside=$!
  set +m
  trap 'kill -- "-$beside" 2>/dev/null || true; cat "$log"; rm "$log"' EXIT
  check "${first[@]}"
  wait "$beside"
)

# passes FILTER COMMAND...: a GoogleTest program must have such tests, and pass them.
passes() { expect 'PASSED +\] [1-9][0-9]* tests?' "${@:2}" --gtest_brief=1 "--gtest_filter=$1"; }

# build_targets PRESET TARGET...
build_targets() {
  configure_preset "$1"
  cmake --build "$root/build/$1" --parallel "$jobs" --target "${@:2}" >&2
}

install_linters() { install_python python ruff==0.17.8 mypy==2.5.0 numpy==2.4.6 nanobind==3.1.0; }

# conda-forge's llama.cpp programs, and the model that their tests convert.
install_llama() {
  install_conda programs/llama "$conda_llama"
  "$root/scripts/download.sh" HuggingFaceTB/SmolLM2-135M-Instruct >/dev/null
}

# A current llama.cpp that loads its backends as the official builds do, and is linked as Ubuntu's
# is. It has the RPC server, which none of conda-forge's builds has.
install_llama_rpc() {
  install_llama_python programs/llama-rpc '
    set(GGML_BACKEND_DL ON CACHE BOOL "" FORCE)
    set(GGML_NATIVE OFF CACHE BOOL "" FORCE)
    set(GGML_RPC ON CACHE BOOL "" FORCE)
    set(CMAKE_CXX_FLAGS_RELEASE "-O1 -DNDEBUG")
    add_link_options(LINKER:-Bsymbolic-functions)
    set(LLAMA_TOOLS_INSTALL ON)
    add_subdirectory(tools/rpc)'
}

vllm_pip() {
  PIP_ROOT_USER_ACTION=ignore "$root/build/vllm/bin/python" -m pip --quiet \
    --disable-pip-version-check "$1" --no-compile --no-warn-conflicts "${@:2}" >&2
}

# vLLM in build/vllm. PyPI has only its build for CUDA, so it gets a CPU torch, and of its other
# requirements those that need no GPU. tests/vllm/stand_ins has what its own operators would do.
install_vllm() {
  local requirements
  install_conda vllm python=3.13 pip pytorch-cpu=2.14.1
  vllm_pip install --no-deps vllm==0.31.0 xgrammar==0.2.7 compressed-tensors==0.17.0
  mapfile -t requirements < <(
    sed -n 's/^Requires-Dist: //p' "$root"/build/vllm/lib/python3.13/site-packages/vllm-*/METADATA |
      grep -Ev 'extra ==|^(torch|nvidia|nvtx|PyNv|flashinfer|tilelang|quack|tokenspeed|humming)' |
      grep -Ev '^(fastsafetensors|instanttensor|xgrammar|compressed-tensors)'
  )
  vllm_pip install "${requirements[@]}" loguru pytest==9.2.0
}

# test_package WHEEL [PYTEST-ARGUMENT...]: tests it as installed: first with only what it requires,
# and then with torch and transformers, on two small models that the tests download.
test_package() {
  local python=$root/build/torch/bin/python alone=$root/build/alone
  install_missing espeak-ng
  "$python" -m venv --clear "$alone"
  "$alone/bin/pip" install --quiet --disable-pip-version-check --no-compile "$1"
  "$alone/bin/python" -I "$root/tests/python/alone.py"
  torch_pip install --force-reinstall --no-deps "$1"
  (cd "$root" && "$python" -m pytest tests/promises tests/python "${@:2}")
}
