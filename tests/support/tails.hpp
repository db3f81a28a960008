// The stores that have tails, and the error of what they hold.
#pragma once

#include "support/subjects.hpp"

namespace kvattn::tests {

struct StorePair {
  StoreChoice keys;
  StoreChoice values;

  std::string name() const { return identifier(keys) + "_" + identifier(values); }
};

inline void PrintTo(const StorePair& stores, std::ostream* stream) {  // NOLINT: GoogleTest's name
  *stream << stores.name();
}

inline constexpr StorePair stores_with_tails[] = {
    {{Compact4::format}, {Compact4::format}},
    {{Compact3::format}, {Compact3::format}},
    {{U4<ByChannel>::format}, {U4<16>::format}},
    {{U8<ByChannel>::format, Order<0, 2, 1, 3>::layout}, {U8<16>::format}},
    {{U8<ByChannel>::format}, {Compact4::format}},
    {{F16::format}, {Compact4::format}}};

inline double relative_error(const Tensor& got, const Tensor& expected) {
  detail::RelativeError error;
  error.add(got.data, std::vector<double>(expected.data.begin(), expected.data.end()));
  return error.value();
}

/// The error of a side's tokens that are read from codes, and were encoded once.
inline double one_rounding(const StorePair& stores, const Shape& shape, Tensor Tokens::*side) {
  const Tokens tokens = Random(99).tokens(640, shape);
  AnyDenseCache cache = make_cache(stores.keys, stores.values, shape, {1, 640, false});
  append(cache, 0, tokens);
  return relative_error(stored(cache.view(), 0, {64, 512}).*side, tokens.slice(64, 448).*side);
}

inline Tokens erased(const Tokens& tokens, Index first, Index end) {
  Tokens result = tokens.slice(0, first);
  result.extend(tokens.slice(end, tokens.size() - end));
  return result;
}

}  // namespace kvattn::tests
