// A cache that gives each sequence a slot of fixed capacity.
#pragma once

#include <kvattn/cache/store.hpp>
#include <kvattn/core/buffer.hpp>
#include <kvattn/core/memory.hpp>
#include <kvattn/view/read.hpp>
#include <kvattn/view/write.hpp>

namespace kvattn {

struct DenseSize {
  Index sequences = 1;
  Index capacity = 0;  // tokens in each sequence
  /// Faster to read, but memory then becomes resident in steps of 2 MiB.
  bool huge_pages = true;
};

}  // namespace kvattn

namespace kvattn::inline KVATTN_ABI {

/// One layer's cache, whose formats and layouts are run-time values. Sequences are numbered from 0
/// and start empty. Any call that throws has changed nothing. It can be moved, but not copied.
class AnyDenseCache {
 public:
  AnyDenseCache(const detail::StoreSpec& keys, const detail::StoreSpec& values, const Shape& shape,
                const DenseSize& size)
      : shape_(detail::resolved(shape)) {
    const Stores stores(keys, values, shape_, size);
    memory_ = detail::Memory(stores.bytes(), size.huge_pages);
    lengths_.zero(size.sequences);
    destinations_.reset(size.sequences);
    view_ = {stores.keys.view_at(memory_.data()),
             stores.values.view_at(memory_.data() + stores.keys.bytes()), lengths_.span()};
  }

  static Index bytes_for(const detail::StoreSpec& keys, const detail::StoreSpec& values,
                         const Shape& shape, const DenseSize& size) {
    return Stores(keys, values, detail::resolved(shape), size).bytes();
  }

  /// The storage that it takes when full.
  Index bytes() const { return memory_.bytes(); }
  /// With `value_dim` filled in.
  const Shape& shape() const { return shape_; }
  Index sequences() const { return lengths_.size(); }
  Index capacity() const { return view_.keys.tokens; }

  Index length(Index sequence) const {
    detail::check_sequence(sequence, sequences());
    return lengths_[sequence];
  }

  /// Valid until the cache is next changed.
  CacheView view() const { return sequences() == 0 ? CacheView{} : view_.view(); }

  /// Whether every request's sequence has room for its `queries` more tokens. Throws ArgumentError
  /// for a batch that no room would help.
  bool can_append(detail::Batch batch) const {
    detail::count_rows(batch);
    detail::check_distinct(batch);
    for (const Request& request : batch) {
      if (!has_room(request)) return false;
    }
    return true;
  }
  bool can_append(Index sequence, Index tokens) const { return can_append({{sequence, tokens}}); }

  /// Appends each request's `queries` rows to its sequence, which the batch may name only once.
  /// Keys and values are [rows of all requests][heads][dim]. Throws CapacityError if a sequence
  /// lacks room, and ArgumentError for a wrong shape or a value that the format cannot hold.
  void append(detail::Batch batch, const ConstRows& keys, const ConstRows& values,
              detail::ExecutorRef executor = {}) {
    const Index tokens = detail::count_rows(batch);
    find_destinations(batch);
    detail::Writer(view_, keys, values, tokens, executor).write(destinations_.span());
    for (const Request& request : batch) lengths_[request.sequence] += request.queries;
  }

  /// Appends all the rows to one sequence.
  void append(Index sequence, const ConstRows& keys, const ConstRows& values,
              detail::ExecutorRef executor = {}) {
    append({{sequence, keys.tokens}}, keys, values, executor);
  }

  /// Keeps a sequence's first `length` tokens; 0 frees the sequence for another use.
  void truncate(Index sequence, Index length) {
    detail::check_range("the length to truncate to", length, 0, this->length(sequence));
    lengths_[sequence] = length;
  }

  /// Fills the rows with what is stored from position `first` on, dequantized.
  void read(Index sequence, Index first, const Rows& keys, const Rows& values) const {
    kvattn::read(view(), sequence, first, keys, values);
  }

 private:
  struct Stores {
    detail::PlacedStore keys;
    detail::PlacedStore values;

    Stores(const detail::StoreSpec& key_spec, const detail::StoreSpec& value_spec,
           const Shape& shape, const DenseSize& size)
        : keys(key_spec, detail::Side::keys, checked(size).sequences, checked(size).capacity,
               shape.heads, shape.key_dim),
          values(value_spec, detail::Side::values, size.sequences, size.capacity, shape.heads,
                 shape.value_dim) {}

    Index bytes() const { return keys.bytes() + values.bytes(); }
  };

  static const DenseSize& checked(const DenseSize& size) {
    detail::check_range("size.sequences", size.sequences, 1);
    detail::check_range("size.capacity", size.capacity, 1);
    return size;
  }

  bool has_room(const Request& request) const {
    return request.queries <= capacity() - length(request.sequence);
  }

  void find_destinations(detail::Batch batch) {
    detail::check_distinct(batch);
    destinations_.reset(sequences());
    for (const Request& request : batch) {
      if (!has_room(request)) {
        detail::fail<CapacityError>({"cannot append ", request.queries, " tokens to sequence ",
                                     request.sequence, "; it holds ", length(request.sequence),
                                     " and its capacity is ", capacity()});
      }
      destinations_.add({request.sequence, length(request.sequence), request.queries});
    }
  }

  Shape shape_;
  detail::Memory memory_;
  detail::Buffer<Index> lengths_;
  WritableCacheView view_;
  detail::Buffer<detail::Destination> destinations_;  // kept, so that no append allocates
};

/// The same cache, with its stores named as types. Construction reserves the storage and touches
/// none of it. Throws ArgumentError for a shape that the formats cannot hold, and CapacityError if
/// the system refuses the memory.
template <detail::StoreType Keys, detail::StoreType Values = Keys>
class DenseCache : public AnyDenseCache {
 public:
  DenseCache(const Shape& shape, const DenseSize& size)
      : AnyDenseCache(keys(), values(), shape, size) {}

  /// What `bytes()` would be, without making the cache.
  static Index bytes_for(const Shape& shape, const DenseSize& size) {
    return AnyDenseCache::bytes_for(keys(), values(), shape, size);
  }

 private:
  static detail::StoreSpec keys() { return Keys::template spec<detail::Side::keys>(); }
  static detail::StoreSpec values() { return Values::template spec<detail::Side::values>(); }
};

}  // namespace kvattn::inline KVATTN_ABI
