// What attention or an indexer reads: a cache, or a View of the caller's own tensors.
#pragma once

#include <optional>

#include "shared_cache.hpp"

namespace kvattn::python {

class Source {
 public:
  Source(const char* name, nb::handle object);

  /// Null for a View.
  SharedCache* cache() const { return cache_; }
  /// 0 if it has no values.
  Index value_dim() const { return value_dim_; }
  /// A View's keys and values. Empty for a cache.
  std::vector<const Tensor*> tensors() const;

  /// The cache must be locked.
  CacheView view() const { return cache_ != nullptr ? cache_->ref().view() : view_; }

 private:
  void read_view(nb::handle object);

  SharedCache* cache_ = nullptr;
  Index value_dim_ = 0;
  std::optional<Tensor> keys_;
  std::optional<Tensor> values_;
  std::vector<Index> lengths_;
  std::vector<std::int32_t> tables_;
  CacheView view_;
};

}  // namespace kvattn::python
