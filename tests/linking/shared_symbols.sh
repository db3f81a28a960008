#!/usr/bin/env bash
# Takes objdump, an object for any x86, and one for a newer CPU. Fails if a function that both define
# has the newer CPU's instructions: link order would decide whether the first object ran them.
set -euo pipefail
objdump=$1

disassemble() { "$objdump" --disassemble --demangle --no-show-raw-insn "$1"; }
# shellcheck disable=SC2016 # it is awk's $0
name='/^[0-9a-f]+ <.*>:$/ { sub(/^[0-9a-f]+ /, ""); name = $0 }'

plain=$(disassemble "$2" | awk "$name"' name { print name }' | sort -u)
vector=$(disassemble "$3" | awk "$name"' $2 ~ /^v/ { print name }' | sort -u)
[[ $(grep -c 'kvattn::' <<<"$plain") -gt 50 && $(grep -c 'kvattn::' <<<"$vector") -gt 20 ]]

shared=$(comm -12 <(echo "$plain") <(echo "$vector"))
if [[ -n $shared ]]; then
  printf 'Link order decides which copy of these runs:\n%s\n' "$shared"
  exit 1
fi
