// What attention or an indexer reads: a cache, or a view of the caller's own tensors.
#pragma once

#include <optional>

#include "shared_cache.hpp"

namespace kvattn::python {

class Source {
 public:
  /// With `Access::write`, it must be a View or a PagedView.
  Source(const char* name, nb::handle object, Access access = Access::read);

  /// Refuses a PagedView whose memory does not fit its format. It needs no sequences yet.
  static void check_pages(nb::handle view);

  /// Null for a view.
  SharedCache* cache() const { return cache_; }
  /// 0 if it has no values.
  Index value_dim() const { return value_dim_; }
  /// A view's keys and values. Empty for a cache.
  std::vector<const Tensor*> tensors() const;

  /// The cache must be locked.
  CacheView view() const { return cache_ != nullptr ? cache_->ref().view() : view_.view(); }
  const WritableCacheView& writable() const { return view_; }

  /// The tokens of a View that is just [token][head][dim], and so may hold packed sequences.
  std::optional<Index> packed_tokens() const;

 private:
  Source() = default;

  void read_view(nb::handle object, Access access);
  void read_pages(nb::handle object, Access access);
  void read_sequences(nb::handle object);

  SharedCache* cache_ = nullptr;
  Index value_dim_ = 0;
  std::optional<Tensor> keys_;
  std::optional<Tensor> values_;
  std::vector<Index> lengths_;
  std::vector<std::int32_t> tables_;
  WritableCacheView view_;
};

}  // namespace kvattn::python
