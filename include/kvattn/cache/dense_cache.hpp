// A cache that gives each sequence a slot of fixed capacity.
#pragma once

#include <kvattn/cache/cache_calls.hpp>

namespace kvattn {

struct DenseSize {
  Index sequences = 1;
  Index capacity = 0;  // tokens in each sequence
  /// Whether densely written memory moves to huge pages, which are faster to read.
  bool huge_pages = true;
};

}  // namespace kvattn

namespace kvattn::detail::inline KVATTN_ABI {

inline PlacedLayer place_dense(const StoreSpec& keys, const StoreSpec& values, const Shape& shape,
                               const DenseSize& size) {
  check_range("size.sequences", size.sequences, 1);
  check_range("size.capacity", size.capacity, 1);
  return {keys, values, shape, size.sequences, size.capacity};
}

}  // namespace kvattn::detail::inline KVATTN_ABI

namespace kvattn::inline KVATTN_ABI {

/// One layer's cache, whose formats and layouts are run-time values. Sequences are numbered from 0
/// and start empty. Any call that throws has changed nothing. It can be moved, but not copied.
class AnyDenseCache : public detail::CacheCalls<AnyDenseCache> {
 public:
  [[gnu::cold]] AnyDenseCache(const detail::StoreSpec& keys, const detail::StoreSpec& values,
                              const Shape& shape, const DenseSize& size)
      : CacheCalls(detail::place_dense(keys, values, shape, size), size.sequences,
                   size.huge_pages) {
    lengths_.zero(size.sequences);
    freed_.zero(size.sequences);
  }

  /// The bytes of storage that the cache takes when it is full.
  Index bytes() const { return memory_bytes(); }
  Index sequences() const { return lengths_.size(); }
  Index capacity() const { return keys().tokens; }

  /// Valid until the cache is next changed.
  CacheView view() const {
    return view_with(
        lengths_.span(),
        {.freed = freed_.span(), .exact = exact_memory(), .own_lengths = lengths_.data()});
  }

 private:
  friend CacheCalls;
  friend detail::Replacement;

  static detail::Retention retention() { return {}; }
  bool has_room(detail::Batch batch) const { return first_without_room(batch) == nullptr; }

  [[noreturn]] void refuse_append(detail::Batch batch, Index /*tokens*/) const {
    const Request& full = *first_without_room(batch);
    detail::fail<CapacityError>({"cannot append ", full.queries, " tokens to sequence ",
                                 full.sequence, "; it holds ", length(full.sequence),
                                 " and its capacity is ", capacity()});
  }

  void lengthen(detail::Batch batch) {
    for (const Request& request : batch) lengths_[request.sequence] += request.queries;
  }

  void cut(Index sequence, Index length) {
    set_extent(sequence, detail::truncated(extent(sequence), {}, length));
  }

  detail::Extent extent(Index sequence) const {
    detail::check_sequence(sequence, sequences());
    return {lengths_[sequence], freed_[sequence]};
  }

  void set_extent(Index sequence, const detail::Extent& extent) {
    lengths_[sequence] = extent.length;
    freed_[sequence] = extent.freed;
  }

  const Request* first_without_room(detail::Batch batch) const {
    const Request* full = nullptr;
    for (const Request& request : batch) {
      const bool fits = request.queries <= capacity() - length(request.sequence);
      if (!fits && full == nullptr) full = &request;
    }
    return full;
  }

  detail::Buffer<Index> lengths_;
  detail::Buffer<detail::Range> freed_;  // by a window, before a sequence was copied or loaded here
};

/// An `AnyDenseCache` whose stores are named as types. Construction reserves the storage and
/// touches none of it. Throws ArgumentError for a shape that the formats cannot hold, and
/// CapacityError if the system refuses the memory.
template <detail::StoreType Keys, detail::ValueStoreType Values = Keys>
class DenseCache : public AnyDenseCache {
 public:
  DenseCache(const Shape& shape, const DenseSize& size)
      : AnyDenseCache(Keys::key_spec(), detail::value_spec<Keys, Values>(), shape, size) {}

  /// What `bytes()` would be, without making the cache.
  static Index bytes_for(const Shape& shape, const DenseSize& size) {
    return detail::place_dense(Keys::key_spec(), detail::value_spec<Keys, Values>(), shape, size)
        .bytes(size.sequences);
  }
};

}  // namespace kvattn::inline KVATTN_ABI
