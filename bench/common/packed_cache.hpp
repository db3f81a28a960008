// A cache as an engine with its own memory keeps it: packed arrays behind a view. It lacks what a
// `DenseCache` adds to a plain order: padded strides, and scales in blocks.
#pragma once

#include "common/stores.hpp"

namespace kvattn::bench {

/// It has as much of `DenseCache`'s interface as timing needs, and trusts its caller.
class PackedCache {
 public:
  PackedCache(const StoreChoice& keys, const StoreChoice& values, const Shape& shape,
              const DenseSize& size);

  CacheView view() const { return view_; }
  void truncate(Index sequence, Index length) { lengths_[sequence] = length; }
  void append(detail::Batch batch, const ConstRows& keys, const ConstRows& values,
              detail::ExecutorRef executor);

 private:
  detail::Memory keys_;
  detail::Memory values_;
  detail::Buffer<Index> lengths_;
  WritableCacheView view_;
};

}  // namespace kvattn::bench
