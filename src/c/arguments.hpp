// The C interface's requests, options and formats, as the library's own.
#pragma once

#include <kvattn/kvattn.hpp>

#include "tensor.hpp"

namespace kvattn::c {

std::vector<Request> to_batch(const kvattn_request* requests, Index count);

inline CacheConfig to_config(const char* format) {
  return format == nullptr ? CacheConfig{} : CacheConfig::parse(format);
}

/// A field that is 0 or 1.
KVATTN_INLINE bool to_flag(const char* name, std::int32_t value) {
  if (value != 0 && value != 1) fail({name, " is ", value, "; it must be 0 or 1"});
  return value == 1;
}

template <class T>
KVATTN_INLINE std::optional<T> unless_zero(T value) {
  return value == 0 ? std::nullopt : std::optional(value);
}

template <class T>
KVATTN_INLINE std::span<T> optional_array(const char* name, T* first, Index count) {
  return first == nullptr ? std::span<T>() : array_of(name, first, count);
}

/// The `queries` tell the lengths of its arrays.
KVATTN_INLINE Options to_options(const kvattn_options* pointer, const ConstRows& queries) {
  static_assert(Arithmetic{KVATTN_FAST} == Arithmetic::fast &&
                Arithmetic{KVATTN_EXACT} == Arithmetic::exact &&
                Arithmetic{KVATTN_RELAXED} == Arithmetic::relaxed);
  static constexpr kvattn_options defaults{};
  const kvattn_options& given = pointer == nullptr ? defaults : checked("options", pointer);
  if (given.arithmetic < KVATTN_FAST || given.arithmetic > KVATTN_RELAXED) {
    fail({"options.arithmetic is ", given.arithmetic,
          "; it must be KVATTN_FAST, KVATTN_EXACT or KVATTN_RELAXED"});
  }
  const Index rows = given.lse == nullptr ? 0 : span_of("queries", queries.tokens, queries.heads);
  return {.scale = unless_zero(given.scale),
          .causal = !to_flag("options.non_causal", given.non_causal),
          .window = unless_zero(given.window),
          .keep_first = unless_zero(given.keep_first),
          .softcap = given.softcap,
          .alibi_slopes = optional_array("options.alibi_slopes", given.alibi_slopes, queries.heads),
          .sinks = optional_array("options.sinks", given.sinks, queries.heads),
          .lse = optional_array("options.lse", given.lse, rows),
          .arithmetic = static_cast<Arithmetic>(given.arithmetic),
          .sample_below = given.sample_below};
}

}  // namespace kvattn::c
