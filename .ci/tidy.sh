#!/usr/bin/env bash
# Runs clang-tidy on all C++. With --brief, it leaves out what takes long and seldom finds anything.
set -euo pipefail
# shellcheck source=.ci/common.sh
source "$(dirname "$0")/common.sh"

install_missing "${all_packages[@]}" clang clang-tidy libomp-dev python3-dev python3-venv \
  libopenmpi-dev googletest g++-aarch64-linux-gnu g++-mingw-w64-x86-64-posix
install_newest_headers
install_ggml
install_linters
cd "$root"

options=(--quiet)
windows_checks='-readability-uppercase-*'  # the suffixes are those of <windows.h>
precisions=0x1ffU
stores=
if [[ ${1:-} == --brief ]]; then
  slow=(bugprone-{assert-side-effect,infinite-loop,multiple-statement-macro,sizeof-expression}
    bugprone-{stringview-nullptr,suspicious-semicolon,suspicious-string-compare}
    bugprone-unused-{raii,return-value} misc-misleading-identifier
    modernize-use-transparent-functors readability-redundant-{control-flow,declaration})
  skipped=$(printf -- '-%s,' "${slow[@]}")
  windows_checks+=',-clang-analyzer-*'
  options+=(--extra-arg={-Xclang,-analyzer-config,-Xclang,max-nodes=75000})  # a third of its steps
  # The generic kernels instantiate every template, so the others take one precision.
  precisions=0x2U
  stores=-DKVATTN_DISPATCH
fi
checks=--checks=${skipped:-}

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
kernels="src/kernels.cpp -- -DKVATTN_SET=set -DKVATTN_PRECISIONS=$precisions"
printf '#include "%s"\n' "$root"/tests/amx/{*_test,count}.cpp >build/lint/amx.cpp

# What no target compiles here, such as the files for other instruction sets and other systems.
other_files() {
  echo "build/lint/python.cpp -- $python_headers -DKVATTN_DISPATCH -DKVATTN_VERSION=nullptr"
  echo "$kernels --target=aarch64-linux-gnu -march=armv8.2-a+dotprod+bf16+i8mm"
  if [[ $(uname -m) == x86_64 ]]; then
    printf '%s\n' "$kernels -march="{haswell,cooperlake,sapphirerapids}
    echo 'tests/amx/emulator.cpp -- -mavx512f'
    echo 'build/lint/amx.cpp -- -Ibench -Itests -DKVATTN_DISPATCH -isystem /usr/include/eigen3'
  fi
  printf "%s -- $windows\n" tests/system/*_test.cpp bench/common/machine_windows.cpp
  printf "%s -- $windows -isystem build/ggml/include\n" tests/ggml/plain_program.cpp \
    integrations/ggml/entry/{loader_windows,plugin}.cpp
  echo 'bench/common/machine_macos.cpp -- -Ibench -isystem build/lint/macos'
  echo "bench/common/stores.cpp -- -Ibench $stores"
  echo 'bench/tune/sets/main.cpp -- -Ibench -DKVATTN_DISPATCH -isystem /usr/include/eigen3'
  echo 'bench/common/team.hpp -- -Ibench'
  echo 'bench/arm/one_call.cpp -- -DKVATTN_DISPATCH'
  printf '%s -- -DKVATTN_DISPATCH -isystem /usr/include/eigen3\n' tests/smoke/smoke_test.cpp \
    tests/manual/given.hpp
  printf '%s --\n' cmake/machine_isas.cpp tests/smoke/narrow_pointers.cpp
  echo 'bench/peers/side_kvattn.cpp -- -fopenmp -DKVATTN_DISPATCH'
  echo 'bench/peers/side_ggml.cpp -- -isystem build/ggml/include'
}

# A line of arguments for each run.
{
  sed -n 's|^ *"file": \(".*"\),\?$|-p build/lint \1|p' build/lint/compile_commands.json | grep .
  other_files | sed "s|\$| -std=c++20 '-I$root/include'|"
} | sed -e "s|^|$checks |" -e "/windows_test/s|^[^ ]*|&$windows_checks|" |
  xargs -P "$jobs" -L1 clang-tidy "${options[@]}"
