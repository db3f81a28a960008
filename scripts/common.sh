# shellcheck shell=bash
# What the other scripts share: the project's root, installing packages, building a preset, and
# checking what a program prints.

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
jobs=${CMAKE_BUILD_PARALLEL_LEVEL:-$(getconf _NPROCESSORS_ONLN)}

# The packages that each kind of program needs.
tuner_packages=(g++ make cmake libxsimd-dev libeigen3-dev libfmt-dev libcli11-dev
  nlohmann-json3-dev rapidjson-dev)
engine_packages=("${tuner_packages[@]}" libicu-dev)
# shellcheck disable=SC2034 # the other scripts use it
all_packages=("${engine_packages[@]}" libbenchmark-dev libgtest-dev libgmock-dev)

# alone COMMAND...: runs an installer when no other script of this checkout is running one.
alone() {
  mkdir -p "$root/build"
  { flock 9 && "$@" 9>&-; } 9>"$root/build/install.lock"
}

# Installs those of the named Debian packages that are missing. Elsewhere CMake finds or fetches.
install_missing() {
  if ! command -v apt-get >/dev/null; then
    echo "kvattn: there is no apt here, so these are taken to be installed: $*" >&2
    return
  fi
  local package missing=() as_root=()
  for package in "$@"; do
    [[ $(dpkg-query -W -f='${db:Status-Status}' "$package" 2>/dev/null) == installed ]] ||
      missing+=("$package")
  done
  ((${#missing[@]})) || return 0

  if ((EUID != 0)); then
    if ! command -v sudo >/dev/null; then
      echo "kvattn: packages are missing; as root, run: apt-get install ${missing[*]}" >&2
      return 1
    fi
    as_root=(sudo)
  fi
  echo "kvattn: installing with apt: ${missing[*]}" >&2
  alone "${as_root[@]}" apt-get update -qq >&2 || echo "kvattn: trying the package lists at hand" >&2
  alone "${as_root[@]}" env DEBIAN_FRONTEND=noninteractive \
    apt-get install -qq -y --no-install-recommends "${missing[@]}" >/dev/null
}

# install_conda FOLDER [--no-deps] PACKAGE...: installs conda-forge packages in build/FOLDER, unless
# it has these very packages already. Fails if there is no micromamba.
install_conda() { has_conda "$@" || alone create_conda "$@"; }

has_conda() { [[ -f $root/build/$1/complete && $(<"$root/build/$1/complete") == "${*:2}" ]]; }

create_conda() {
  local prefix=$root/build/$1
  ! has_conda "$@" || return 0  # another script made it meanwhile
  if ! command -v micromamba >/dev/null; then
    echo "kvattn: there is no micromamba to install ${*:2}" >&2
    return 1
  fi
  echo "kvattn: installing from conda-forge, in build/$1: ${*:2}" >&2
  rm -rf "$prefix"
  micromamba create --quiet --yes --root-prefix "$root/build/conda" --prefix "$prefix" \
    --override-channels --channel conda-forge "${@:2}" >&2 && echo "${*:2}" >"$prefix/complete"
}

# install_python FOLDER PIP-ARGUMENT...: makes a Python environment in build/FOLDER, unless it has
# these very packages already.
install_python() {
  local folder=$root/build/$1
  shift
  [[ -f $folder/installed && $(<"$folder/installed") == "$*" ]] && return
  echo "kvattn: installing from PyPI, in $folder: $*" >&2
  python3 -m venv --clear "$folder"
  "$folder/bin/pip" install --quiet --disable-pip-version-check --no-compile "$@" >&2
  echo "$*" >"$folder/installed"
}

# What writes models for llama.cpp, and tests it.
gguf_packages=(gguf==0.19.0 numpy==2.4.6 ml_dtypes==0.7.0 safetensors==0.8.0 pytest==9.2.0)

# install_llama_python FOLDER [CMAKE-CODE]: an environment with llama-cpp-python, which compiles a
# current llama.cpp for this CPU. The code runs as its project starts.
install_llama_python() {
  install_missing g++ make cmake git python3-venv
  # Its Python code needs only the core library, which takes half the time to compile.
  local core_only
  core_only=$(mktemp)
  printf '%s\n' 'set(LLAMA_BUILD_COMMON OFF)' "${2:-}" >"$core_only"
  CMAKE_BUILD_PARALLEL_LEVEL=$jobs \
    CMAKE_ARGS="-DLLAVA_BUILD=OFF -DCMAKE_PROJECT_llama.cpp_INCLUDE=$core_only" \
    install_python "$1" --no-cache-dir llama-cpp-python==0.3.38 "${gguf_packages[@]}"
  rm "$core_only"
}

# The same llama.cpp with its llama-server. Only ggml's CPU backend is fully optimized.
install_llama_server() {
  # shellcheck disable=SC2016 # CMake expands them
  install_llama_python programs/llama-server '
    foreach(part BUILD_COMMON BUILD_TOOLS BUILD_SERVER TOOLS_INSTALL)
      set(LLAMA_${part} ON)
    endforeach()
    foreach(part BUILD_UI USE_PREBUILT_UI BUILD_APP OPENSSL)
      set(LLAMA_${part} OFF)
    endforeach()
    add_compile_options("$<$<NOT:$<STREQUAL:$<TARGET_PROPERTY:NAME>,ggml-cpu>>:-O1>")'
}

# ONNX Runtime, OpenVINO and matplotlib, in build/peers/venv.
install_peers_python() {
  local requirements
  mapfile -t requirements < <(grep '^[a-z]' "$root/bench/peers/requirements.txt")
  install_missing python3-venv
  install_python peers/venv --no-deps "${requirements[@]}"
}

# Prints the best of kvattn's instruction sets that this CPU runs.
best_isa() {
  mkdir -p "$root/build"
  "${CXX:-g++}" -std=c++20 -I"$root/include" "$root/cmake/machine_isas.cpp" \
    -o "$root/build/machine-isas" && "$root/build/machine-isas" | tail -n 1
}

torch_pip() {
  PIP_ROOT_USER_ACTION=ignore "$root/build/torch/bin/python" -m pip --quiet \
    --disable-pip-version-check "$@" >&2
}

# A Python environment with a CPU build of torch, and transformers, in build/torch.
install_torch() {
  install_conda torch python=3.13 pip pytorch-cpu=2.14.1
  torch_pip install --no-compile mypy==2.5.0 pytest==9.2.0 transformers==5.27.1
}

# ggml's headers and a plain build come with llama.cpp, and builds for each x86 CPU with ollama.
conda_llama='llama.cpp=9222=cpu*'
install_ggml() {
  install_conda ggml --no-deps "$conda_llama" 'ollama=0.24.0=cpu*' ||
    echo "kvattn: what needs ggml is left out, unless the system has it" >&2
}

# The newest releases of the tuner's libraries, in build/headers. Debian's are older, and lie among
# Linux's own headers, which a compiler for another system must not see.
install_newest_headers() {
  install_conda headers --no-deps xsimd=14.2.0 eigen=5.0.1 fmt=12.2.0 cli11=2.7.2 \
    nlohmann_json=3.12.0 rapidjson=1.1.0.post20250205
}

# The compiler for macOS and musl, as build/zig/zig.
install_zig() {
  install_missing python3-venv
  install_python zig ziglang==0.17.1
  ln -sf "$root"/build/zig/lib/python3*/site-packages/ziglang/zig "$root/build/zig/zig"
  export ZIG_GLOBAL_CACHE_DIR=$root/build/zig-cache
}

# MinGW's compilers, and a wine that keeps its files in build/wine and opens no windows.
install_wine() {
  install_missing g++-mingw-w64-x86-64-posix lld wine wine64
  export WINEPREFIX=$root/build/wine WINEDEBUG=-all LC_ALL=C.UTF-8
  export WINEDLLOVERRIDES='mscoree,mshtml,winedbg.exe,winemenubuilder.exe=d'
}

# With KVATTN_WERROR=ON in the environment, warnings are errors. KVATTN_ONNX_CASES is passed on too,
# and so are further arguments.
configure_preset() {
  command -v ccache >/dev/null || install_missing ccache || echo "kvattn: building without it" >&2
  (cd "$root" && cmake --preset "$1" --log-level=NOTICE --no-warn-unused-cli \
    "-DKVATTN_WERROR=${KVATTN_WERROR:-OFF}" "-DKVATTN_ONNX_CASES=${KVATTN_ONNX_CASES:-}" \
    "${@:2}") >/dev/null
}

# Builds a preset in build/PRESET. It reports on stderr, which leaves stdout to the program that
# runs next.
build_preset() {
  configure_preset "$@"
  (cd "$root" && cmake --build --preset "$1" --parallel "$jobs") >&2
}

test_preset() { (cd "$root" && ctest --parallel "$jobs" --preset "$@"); }

# expect PATTERN COMMAND...: it must succeed, and print a match. The status alone will not do: wine's
# may be 0 after a crash, and GoogleTest's is 0 if its filter leaves no test.
expect() {
  local printed
  if ! printed=$("${@:2}" 2>&1) || [[ $printed == *Unhandled* ]] || ! [[ $printed =~ $1 ]]; then
    printf '%s\nkvattn: expected "%s" from %s\n' "$printed" "$1" "${*:2}" >&2
    exit 1
  fi
  echo "kvattn: ${*:2}: ${BASH_REMATCH[0]}"
}
