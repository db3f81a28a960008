#!/usr/bin/env bash
# Runs clang-tidy on all C++. With --analyzer, it runs only clang's analyzer, and that in full.
set -euo pipefail
# shellcheck source=.ci/common.sh
source "$(dirname "$0")/common.sh"

install_missing "${all_packages[@]}" clang clang-tidy libomp-dev python3-dev python3-venv \
  libopenmpi-dev googletest g++-aarch64-linux-gnu g++-mingw-w64-x86-64-posix
install_newest_headers
install_ggml
install_linters
cd "$root"

options=(-quiet)
# The suffixes are those of <windows.h>.
windows_test='tests/system/windows_test.cpp -checks=-clang-analyzer-*,-readability-uppercase-*'
if [[ ${1:-} == --analyzer ]]; then
  options+=('-checks=-*,clang-analyzer-*' -extra-arg={-Xclang,-analyzer-config,-Xclang,max-nodes=225000})
  windows_test=tests/system/windows_test.cpp
fi

configure_preset lint
# The Python module, as one file.
printf '#include "%s"\n' "$root"/integrations/python/*.cpp >build/lint/python.cpp
python_headers=$(build/python/bin/python -c 'import nanobind, sysconfig
print("-isystem", nanobind.include_dir(), "-isystem", sysconfig.get_path("include"))')
mingw=$(dirname "$(x86_64-w64-mingw32-gcc-posix -print-libgcc-file-name)")/include/c++
windows="--target=x86_64-w64-mingw32 -isystem $mingw -isystem $mingw/x86_64-w64-mingw32"
windows+=' -isystem build/headers/include -isystem build/headers/include/eigen3'
windows+=' -isystem /usr/src/googletest/googletest/include -Ibench -Itests -DKVATTN_DISPATCH'
mkdir -p build/lint/macos/sys
echo 'int sysctlbyname(const char*, void*, unsigned long*, void*, unsigned long);' \
  >build/lint/macos/sys/sysctl.h
kernels='src/kernels.cpp -- -DKVATTN_SET=set -DKVATTN_PRECISIONS=0x1ffU'

# What no target compiles here, such as the files for other instruction sets and other systems.
other_files() {
  echo "build/lint/python.cpp -- $python_headers -DKVATTN_DISPATCH -DKVATTN_VERSION=nullptr"
  echo "$kernels --target=aarch64-linux-gnu -march=armv8.2-a+dotprod+bf16"
  [[ $(uname -m) != x86_64 ]] || printf '%s\n' "$kernels -march="{haswell,cooperlake}
  printf "%s -- $windows\n" tests/system/spills_test.cpp "$windows_test" bench/common/machine_windows.cpp
  echo 'bench/common/machine_macos.cpp -- -Ibench -isystem build/lint/macos'
  printf '%s -- -Ibench\n' bench/common/{stores.cpp,team.hpp}
  printf '%s -- -DKVATTN_DISPATCH -isystem /usr/include/eigen3\n' tests/smoke/smoke_test.cpp \
    tests/manual/given.hpp
  printf '%s --\n' cmake/machine_isas.cpp tests/smoke/narrow_pointers.cpp
  echo 'bench/peers/side_kvattn.cpp -- -fopenmp -DKVATTN_DISPATCH'
  echo 'bench/peers/side_ggml.cpp -- -isystem build/ggml/include'
}

run-clang-tidy "${options[@]}" -j "$jobs" -p build/lint
other_files | sed "s|\$| -std=c++20 -I$root/include|" | xargs -P "$jobs" -L1 clang-tidy "${options[@]}"
