#!/usr/bin/env bash
# Compiles each public header alone, and runs a part of the tests with the newest xsimd and Eigen
# and with unusual flags. The tests and sanitize.sh have both compilers with the system's libraries,
# which on Debian 12 are the oldest that kvattn supports.
set -euo pipefail
# shellcheck source=.ci/common.sh
source "$(dirname "$0")/common.sh"

install_missing "${all_packages[@]}" clang libclang-rt-dev
install_ggml
install_newest_headers
cd "$root/build"
# TSan's fixed addresses may clash with the random ones of newer kernels. A container may forbid this.
launcher=(setarch -R)
setarch -R true 2>/dev/null || launcher=()
native=-march=native
[[ $(uname -m) == x86_64 ]] || native=-mcpu=native
flags=(-std=c++20 "$native" -Wall -Wextra -Wconversion -Wshadow -Wpedantic -Werror -I../include
  -isystem headers/include -isystem headers/include/eigen3)

headers=(kvattn interop/eigen interop/ggml testing/conformance)

# check_with COMPILER FLAG...
check_with() {
  for header in "${headers[@]}"; do
    "$@" "${flags[@]}" -isystem ggml/include -fsyntax-only -x c++ - <<<"#include <kvattn/$header.hpp>"
  done
  "$@" "${flags[@]}" ../tests/smoke/smoke_test.cpp -o "smoke-$1" -lgtest_main -lgtest -pthread
  passes '*' "${launcher[@]}" "./smoke-$1"
  echo "kvattn: passed with $*"
}

# Newer releases of xsimd refuse more sets of flags, and this machine may run few of dispatch's.
cat >isas.cmake <<CMAKE
cmake_minimum_required(VERSION 3.22)
include([[$root/cmake/Dispatch.cmake]])
set(CMAKE_SYSTEM_PROCESSOR $(uname -m))
set(CMAKE_SIZEOF_VOID_P 8)
kvattn_isas(isas)
foreach(isa IN LISTS isas)
  kvattn_isa_flags(\${isa} flags)
  execute_process(COMMAND g++ -std=c++20 \${flags} -I../include -isystem headers/include -include
                  kvattn/simd/simd.hpp -fsyntax-only -x c++ /dev/null COMMAND_ERROR_IS_FATAL ANY)
endforeach()
CMAKE
cmake -P isas.cmake

check_with g++ -O2 -ffast-math &
check_with clang++ -O1 -fno-exceptions -fsanitize=thread
wait $!
