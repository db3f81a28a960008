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
/// and start empty. Any call that throws has changed nothing. It can be moved, and cloned.
class AnyDenseCache : public detail::CacheCalls<AnyDenseCache> {
 public:
  KVATTN_COLD AnyDenseCache(const detail::StoreSpec& keys, const detail::StoreSpec& values,
                            const Shape& shape, const DenseSize& size)
      : CacheCalls(detail::place_dense(keys, values, shape, size), size.sequences,
                   size.huge_pages) {
    lengths_.zero(size.sequences);
    freed_.zero(size.sequences);
    histories_.zero(size.sequences);
  }

  /// The bytes of storage that the cache takes when it is full.
  Index bytes() const { return memory_bytes(); }
  Index sequences() const { return lengths_.size(); }
  Index capacity() const { return keys().tokens; }

  /// Valid until the cache is next changed.
  CacheView view() const {
    return view_with(lengths_.span(), {.freed = freed_.span(),
                                       .exact = exact_memory(),
                                       .own_lengths = lengths_.data(),
                                       .histories = histories_.data()});
  }

  /// Gives every sequence room for `capacity` tokens. It copies the tokens to new memory.
  void grow(Index capacity) {
    detail::check_range("the capacity to grow to", capacity, this->capacity());
    if (capacity > this->capacity()) *this = copy_with(capacity);
  }

  /// Gives the memory of all tokens that were cut back to the system: each system page that holds
  /// no token. A layout that scatters tokens may leave few of those until the cache is empty. It
  /// takes time in proportion to the cache's contents.
  void shrink() { discard_all_but(used_tokens().span()); }

  AnyDenseCache clone() const { return copy_with(capacity()); }

 private:
  friend CacheCalls;
  friend detail::Appending<AnyDenseCache>;
  friend detail::Replacement;

  KVATTN_COLD AnyDenseCache copy_with(Index capacity) const {
    const auto used = used_tokens();
    AnyDenseCache copy(key_spec(), value_spec(), shape(),
                       {sequences(), capacity, wants_huge_pages()});
    copy.lengths_.assign(lengths_.span());
    copy.freed_.assign(freed_.span());
    copy.histories_.assign(histories_.span());
    copy.copy_from(*this, used.span());
    const CacheView from = view();
    const CacheView to = copy.view();
    for (Index id = 0; id < sequences(); ++id) {
      if (lengths_[id] == 0) continue;
      detail::copy_exact_tokens(from, detail::find_sequence(to, id).exact,
                                detail::find_sequence(from, id).exact, lengths_[id],
                                histories_[id]);
    }
    return copy;
  }

  detail::Buffer<detail::UsedTokens> used_tokens() const {
    detail::check_view(view());
    detail::Buffer<detail::UsedTokens> used;
    for (Index id = 0; id < sequences(); ++id) {
      if (lengths_[id] == 0) continue;
      used.reserve(used.size() + 2);
      // Both may be empty, and the sequence still has its exact tokens.
      for (const detail::Range held : extent(id).stored(freed_multiple()).held()) {
        used.add({id, held});
      }
    }
    return used;
  }

  static bool has_room(Index, const detail::Edit&, const detail::Extent&) { return true; }

  template <class Write>
  void edit(Index sequence, const detail::Edit& edit, const detail::Extent& after, Write write) {
    // Tokens may move to where a window had freed others.
    for (const detail::Range held : after.stored(freed_multiple()).held()) {
      claim_memory({sequence, held.within({edit.first, after.length})});
    }
    set_extent(sequence, after);
    write(nullptr, after.length);
  }

  static detail::Retention retention() { return {}; }
  static void announce(Index, Index) {}
  detail::Range freed_by(const Request& request) const { return freed_[request.sequence]; }
  bool has_room(detail::Batch batch) const { return first_without_room(batch) == nullptr; }

  [[noreturn]] void refuse_append(detail::Batch batch, Index /*tokens*/) const {
    const Request& full = *first_without_room(batch);
    detail::fail<CapacityError>({"cannot append ", full.queries, " tokens to sequence ",
                                 full.sequence, "; it holds ", length(full.sequence),
                                 " and its capacity is ", capacity()});
  }

  void lengthen(detail::Batch batch) {
    for (const Request& request : batch) {
      const Index first = lengths_[request.sequence];
      const Index end = first + request.queries;
      // The block that has the last token was claimed with it.
      claim_memory({request.sequence, {detail::round_up(first, detail::block_tokens), end}});
    }
    for (const Request& request : batch) lengths_[request.sequence] += request.queries;
  }

  detail::History& cut(Index sequence, Index length) {
    set_extent(sequence, detail::truncated(extent(sequence), {}, length));
    return histories_[sequence];
  }

  detail::Extent extent(Index sequence) const {
    detail::check_sequence(sequence, sequences());
    return {lengths_[sequence], freed_[sequence]};
  }

  void set_extent(Index sequence, const detail::Extent& extent) {
    KVATTN_ASSERT(extent.length >= 0 && extent.length <= capacity());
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
  detail::Buffer<detail::History> histories_;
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

  DenseCache clone() const { return DenseCache(AnyDenseCache::clone()); }

 private:
  explicit DenseCache(AnyDenseCache&& cache) : AnyDenseCache(std::move(cache)) {}
};

}  // namespace kvattn::inline KVATTN_ABI
