// Checks the numbers and the arrays of a call's options. visibility.hpp checks its windows.
#pragma once

#include <kvattn/attention/options.hpp>
#include <kvattn/core/rows.hpp>
#include <kvattn/kernel/softmax/state.hpp>

namespace kvattn::detail::inline KVATTN_ABI {

KVATTN_NOINLINE inline void check_number(const char* name, float value, float least, float most) {
  const bool finite = (bits_as<int>(value) & INT32_MAX) < infinity_bits;
  if (finite && value >= least && value <= most) return;
  fail({name, " is ", value, "; it must be from ", least, " to ", most});
}

inline void check_per_head(const char* name, std::span<const float> each, Index heads) {
  if (each.empty() || std::ssize(each) == heads) return;
  fail({name, " has ", each.size(), " entries; it must have one for each of the ", heads,
        " query heads, or none"});
}

/// Returns the scale of the scores.
inline float check_options(const Options& options, const ConstRows& queries, bool shared_values) {
  if (shared_values && !options.scale) {
    fail({"options.scale is missing; values that are shared with the keys need it, as a model's ",
          "scale does not follow from the latent head size"});
  }
  // Not `value_or`: the linker could swap it for a copy that was compiled for a newer CPU.
  const float scale =
      options.scale ? *options.scale : 1 / scalar::sqrt(static_cast<float>(queries.dim));
  check_number("options.scale", scale, -1e38F, 1e38F);
  if (bits_as<unsigned>(options.softcap) << 1 != 0) {
    check_number("options.softcap, if it is not 0,", options.softcap, 1e-30F, 1e30F);
  }
  if (bits_as<unsigned>(options.sample_below) != 0) {
    check_number("options.sample_below", options.sample_below, 0, 1);
  }
  check_per_head("options.alibi_slopes", options.alibi_slopes, queries.heads);
  check_per_head("options.sinks", options.sinks, queries.heads);
  for (const float x : options.alibi_slopes) check_number("an ALiBi slope", x, -1e18F, 1e18F);
  for (const float x : options.sinks) {
    if (!is_minus_infinity(x)) check_number("a sink", x, -0x1.fffffep127F, 1e38F);
  }
  const Index rows = checked_product(queries.tokens, queries.heads);
  if (!options.lse.empty()) check_range("the size of options.lse", std::ssize(options.lse), rows);
  return scale;
}

}  // namespace kvattn::detail::inline KVATTN_ABI
