#!/usr/bin/env bash
# Takes nm, and the shared and the static C library. Each must define the header's functions, and
# nothing else that a program could see.
set -euo pipefail

declared=$(grep -v '^static\|^ *//' "$(dirname "$0")/../../include/kvattn/kvattn.h" |
  grep -oE '\bkvattn_[a-z_]+\(' | tr -d '(' | sort)
[[ $declared == *kvattn_step_attend* ]]
defined() { "$1" --defined-only --extern-only --portability "${@:2}" | awk 'NF > 1 { print $1 }' | sort; }
diff <(echo "$declared") <(defined "$1" --dynamic "$2")
diff <(echo "$declared") <(defined "$1" "$3")
