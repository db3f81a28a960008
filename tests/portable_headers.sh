#!/usr/bin/env bash
# Takes a compiler. Only the headers for the compiler and the system, and simd/, may go beyond
# standard C++; no name may be one of Xlib's macros; and MSVC must be told what to use instead.
set -euo pipefail
cd "$(dirname "$0")/../include"

beyond='__builtin|__atomic|__attribute__|gnu::|\basm\b|#pragma GCC|\berrno\b|thread_local\b[^s]'
beyond+='|#include <(sys/|[a-z]+\.h>)'
grep -qE "$beyond" kvattn/core/compiler.hpp  # so the pattern does find such things
if grep -rnE "$beyond" kvattn --exclude=compiler.hpp --exclude-dir=system --exclude-dir=simd |
  grep -vE '<(omp|ggml)\.h>|/kvattn\.h:.*<stdint\.h>'; then
  exit 1
fi

if grep -rnE '^[^/"]*\b(Status|Bool|None|Success|True|False|Always|Above|Below)\b' kvattn; then
  exit 1
fi

printed=$("$1" -E -U__clang__ -D_MSC_VER=1940 kvattn/core/compiler.hpp -I. 2>&1 >/dev/null) || true
[[ $printed == *"error"*"MSVC cannot"*"use <kvattn/kvattn.h> and libkvattn"* ]]
