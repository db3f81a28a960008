#!/usr/bin/env bash
# Fails if two objects with different flags define the same function of the library's. Only the
# errors, and the members and containers of plain structs, may be shared: they do no vector work.
set -euo pipefail
nm=$1

functions() { "$nm" --defined-only --demangle "$1" | sed -n 's/^[0-9a-f]* [WT] //p' | sort -u; }

[[ $(functions "$2" | grep -c 'kvattn::') -gt 100 ]]
shared=$(comm -12 <(functions "$2") <(functions "$3") | grep '^\([a-z ]* \)\?kvattn::' |
  grep -v '^kvattn::[A-Za-z]*Error::' || true)
if [[ -n $shared ]]; then
  printf 'Link order decides which copy of these runs:\n%s\n' "$shared"
  exit 1
fi
