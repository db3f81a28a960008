#!/usr/bin/env bash
# Models the kernels' cycles on Neoverse V1 and V2, on any Linux machine. Arguments go to
# bench/arm/main.py; try --help.
set -euo pipefail
# shellcheck source=scripts/common.sh
source "$(dirname "$0")/common.sh"

install_missing clang ccache g++-aarch64-linux-gnu libxsimd-dev qemu-user python3
install_conda llvm llvm-tools=22
folder=$root/build/arm-model
mkdir -p "$folder"

# build ISA EXTENSIONS
build() {
  local compiler=(clang++ --target=aarch64-linux-gnu)
  ccache "${compiler[@]}" -std=c++20 -O2 -DNDEBUG "-march=armv8.2-a+$2" "-I$root/include" \
    -c "$root/bench/arm/one_call.cpp" -o "$folder/$1.o"
  "${compiler[@]}" -static "$folder/$1.o" -o "$folder/$1"
}
build neon_bf16 dotprod+bf16
build neon_mmla dotprod+bf16+i8mm
PATH=$root/build/llvm/bin:$PATH exec python3 "$root/bench/arm/main.py" "$folder" "$@"
