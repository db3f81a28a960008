#!/usr/bin/env bash
# Takes nm, an object that must define no kernel, and one that attends, both with line tables. A
# kernel is known by the folder of its source, and the second object shows that this finds them.
set -euo pipefail
nm=$1

kernels_in() {
  "$nm" --demangle --defined-only --line-numbers "$1" | awk '$2 ~ /^[TtW]$/ && /\t.*kvattn\/kernel\//'
}

if (($(kernels_in "$3" | wc -l) < 50)); then
  echo "This check is blind: it finds too few kernels in $3"
  exit 1
fi
leaked=$(kernels_in "$2")
if [[ -n $leaked ]]; then
  printf 'The linker could pick these unoptimized kernels:\n%s\n' "$leaked"
  exit 1
fi
