#!/usr/bin/env bash
# Takes a command with which zig links for macOS, and runs it. zig's linker ignores a list of
# exported symbols, so a library that has one is linked again by lld, from the same inputs.
set -euo pipefail
build=$(dirname "$0")/../../build

# zig's own command line, which lld takes below, lacks these.
options=() words=("$@")
for i in "${!words[@]}"; do
  case ${words[i]} in
    -compatibility_version | -current_version) options+=("${words[@]:i:2}") ;;
    -exported_symbols_list) exports=${words[i + 2]} ;;  # after an -Xlinker
  esac
done
[[ -n ${exports:-} ]] || exec "$@"

printed=$("$@" -v 2>&1) || { echo "$printed" >&2 && exit 1; }
read -ra inputs < <(sed -n 's/^zig ld //p' <<<"$printed" && echo)
# zig's description of libSystem names a variant of arm64e that lld does not know.
mkdir -p system
sed 's/arm64e\.x1/arm64e/g' "$(dirname "$(realpath "$build/zig/zig")")/lib/libc/darwin/libSystem.tbd" \
  >system/libSystem.tbd
exec "$build/toolchains/lld/bin/ld64.lld" -arch arm64 -Lsystem -S -x -exported_symbols_list "$exports" \
  "${options[@]}" "${inputs[@]}"
