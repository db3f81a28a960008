#!/usr/bin/env bash
# Takes a compiler and its flags. A format that lacks something must fail to compile, with a message
# that says what.
set -euo pipefail
compiler=("$@")

complete='
#include <kvattn/format/floats.hpp>
using namespace kvattn;
using namespace kvattn::detail;
struct Traits : FloatTraits<Precision::f16, Half> {
  static constexpr Index file_number = 1;
  static constexpr const char* name = "f16";
  static constexpr const char* aliases = "";
  static constexpr float largest = 65504;
  static constexpr std::uint32_t not_finite = 0x7c00;
  static Half encode(float value);
  static float decode(Half cell);
};
constexpr FormatInfo info = info_of<Traits>;'

compile() { "${compiler[@]}" -fsyntax-only -x c++ - <<<"$1" 2>&1; }

# refused WORDS CODE
refused() {
  local output
  if output=$(compile "$2") || ! grep -qE "error: static.assert.*$1" <<<"$output"; then
    echo "expected an error with: $1" && echo "$output" && exit 1
  fi
}

compile "$complete"
for member in file_number name aliases largest not_finite encode decode; do
  refused "must state .*$member" "$(grep -v " ${member}[ (]" <<<"$complete")"
done
refused 'integer codes of 4 or 8 bits' '#include <kvattn/format/integers.hpp>
using namespace kvattn::detail;
struct Two : U4Traits { static constexpr Packing packing = {2, 2, true}; };
constexpr FormatInfo info = info_of<Two>;'
refused 'needs a vector load' "$complete
#include <kvattn/kernel/load/cells.hpp>
FloatCells<Traits> cells;"
