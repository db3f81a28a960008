// A long step's new tokens in f16, from which a layer's tails are written again for its readers.
#pragma once

#include <kvattn/model/model_layout.hpp>

namespace kvattn::detail::inline KVATTN_ABI {

/// Those of one layer. It refers to its arguments.
class KeptTokens {
 public:
  /// `memory` has so many `tokens` for each layer that has readers.
  KeptTokens(const ModelLayout& layout, Index layer, const CacheView& view, std::byte* memory,
             Index tokens)
      : view_(view), tokens_(tokens), keys_(memory) {
    for (Index i = 0; i < layer; ++i) keys_ += tokens * layout.layer(i).kept_bytes;
    values_ = keys_ + tokens * ModelLayout::exact_token_bytes(view.keys);
  }

  void fill(const ConstRows& keys, const ConstRows& values) const {
    const simd::DefaultFloatMode mode;
    fill(view_.keys, keys_, keys);
    fill(view_.values, values_, values);
  }

  ConstRows keys() const { return rows_of(view_.keys, keys_); }
  ConstRows values() const { return rows_of(view_.values, values_); }

 private:
  /// As an exact run whose ring has room for them all, so that they are rounded as a tail's are.
  void fill(const StoreView& store, std::byte* memory, const ConstRows& from) const {
    if (!store.has_exact_tokens()) return;
    StoreView halves = exact_store(store, nullptr);
    halves.planes = {memory, memory, memory};
    const Range all{0, tokens_};
    const Run run{&halves, nullptr, all, all, all};
    const Index head_stride = from.head_stride * element_bytes(from.precision);
    for (Index token = 0; token < tokens_; ++token) {
      run.write_token(token, {0, store.heads}, row_at(from, token, 0), head_stride);
    }
  }

  /// Zeros, for a side that has no exact tokens to write.
  ConstRows rows_of(const StoreView& store, const std::byte* memory) const {
    static constexpr Half zero{};
    const Index dim = store.dim();
    if (!store.has_exact_tokens()) {
      return {&zero, Precision::f16, tokens_, store.heads, dim, 0, 0, 0};
    }
    return {memory, Precision::f16, tokens_, store.heads, dim, store.heads * dim, dim};
  }

  const CacheView& view_;
  Index tokens_;
  std::byte* keys_;
  std::byte* values_;
};

}  // namespace kvattn::detail::inline KVATTN_ABI
