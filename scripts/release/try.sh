# shellcheck shell=bash
# shellcheck disable=SC2154 # common.sh and targets.sh set them
# Runs an archive's files, for the target that `use_target` has chosen. Each `try_` function takes
# the archive's folder, works in the current one, and needs no compiler.

# build_trials FOLDER: builds the programs that the `try_` functions run, in build/release/trials.
build_trials() {
  local trials=$release/trials/$target flags=() platform=manylinux_2_28_${target#linux-}
  mkdir -p "$trials"
  case $target in
    linux-*) flags=(-specs=builtin.specs -pthread -ldl) ;;
    windows-*) platform=win_amd64 ;;
  esac
  "$cc" -std=c99 -I"$1/include" "$root/tests/c/c_test.c" -L"$1/lib" -lkvattn -lm "${flags[@]}" \
    -o "$trials/c_test$exe"
  [[ $target != macos-* ]] || return 0

  [[ $target == linux-* ]] || flags=(-municode -static)
  "$cxx" -std=c++20 -isystem "$toolchains/ggml/include" "$root/tests/ggml/plain_program.cpp" \
    "${flags[@]}" -o "$trials/plain-program$exe"
  # A ggml that others have built: for Windows, with MSVC.
  install_missing python3-venv
  install_python "toolchains/ggml-$target" --no-deps --upgrade --only-binary :all: \
    --platform "$platform" --python-version 3.12 --target "$toolchains/ggml-$target/wheel" \
    pywhispercpp==1.5.1
}

try_tuner() {
  echo '{"num_attention_heads": 2, "head_dim": 32, "num_hidden_layers": 1}' >模型.json
  rm -f 結果.json
  expect '(avx|amx|neon)[a-z0-9_]* kernels, 2 threads' "${run[@]}" "$1/bin/kvattn-tune$exe" \
    --config 模型.json --json 結果.json --tokens 300 --hot --formats u8 --layouts tiled --threads 2
  grep -q '"recommended"' 結果.json
}

# try_c_program FOLDER PROGRAM: a build of tests/c/c_test.c.
try_c_program() {
  local launch=("${run[@]}")
  if [[ ${launch[*]} == *--library-path* ]]; then launch[-1]+=":$1/lib"; fi
  LD_LIBRARY_PATH=$1/lib WINEPATH=$1/bin \
    expect 'all [0-9]+ checks passed' "${launch[@]}" "$2" "$root/tests/prompt"
}

try_c_library() { try_c_program "$1" "$release/trials/$target/c_test$exe"; }

# try_plug_in FILE: copied beside ggml, and named in ggml's variable.
try_plug_in() {
  local folder='ggml 模型' file program=("${run[@]}" "$release/trials/$target/plain-program$exe")
  local taken='took over flash attention.*right by kvattn' wheel=$toolchains/ggml-$target/wheel
  rm -rf "$folder" && mkdir "$folder"
  if [[ $target == linux-* ]]; then cp "$wheel"/*.libs/* "$folder"; else cp "$wheel"/*.dll "$folder"; fi
  for file in "$folder"/*ggml-*; do program+=(open "$file"); done
  program+=(search "$folder")

  expect 'right by ggml' "${program[@]}"
  cp "$1" .
  GGML_BACKEND_PATH=./${1##*/} expect "$taken" "${program[@]}"
  mv "${1##*/}" "$folder"
  expect "$taken" "${program[@]}"
  expect "$taken" "${program[@]}" unload search "$folder"
  [[ $target != *-x86_64 ]] ||
    KVATTN_ISA=generic expect 'no vector kernels.*right by ggml' "${program[@]}"
}

try_archive() {
  try_tuner "$1"
  try_c_library "$1"
  try_plug_in "$1/$plug_in"
}
