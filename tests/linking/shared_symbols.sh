#!/usr/bin/env bash
# Takes objdump, an object for any x86, one for a newer CPU, and the linker. Fails if a function that
# both define has the newer CPU's instructions: link order would decide whether the first ran them.
set -euo pipefail
objdump=$1 linker=$4
merged=$(mktemp)
trap 'rm "$merged"' EXIT

# As one section, since objdump's time grows with the square of their number.
disassemble() {
  "$linker" -r --force-group-allocation -T <(echo 'SECTIONS { .text : { *(.text*) } }') "$1" -o "$merged"
  "$objdump" --disassemble --demangle --no-show-raw-insn "$merged"
}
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
