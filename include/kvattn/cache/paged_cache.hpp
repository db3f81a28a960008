// A cache whose sequences take pages from one pool, and can share them.
#pragma once

#include <kvattn/cache/cache_calls.hpp>
#include <kvattn/cache/exact_pool.hpp>
#include <kvattn/pages/page_table.hpp>

namespace kvattn {

struct PagedSize {
  Index pages = 0;
  Index page_size = 64;  // tokens: a power of two, from 16 to 65,536
  /// For a sliding-window layer: how many of its last tokens a sequence needs. 0 keeps them all.
  Index window = 0;
  Index keep_first = 0;  // tokens at the start that a window never frees
  /// How many tokens can always be rolled back, in spite of a window. With 0, the cache keeps
  /// enough for 64 while its pool has the room. While there is room, it also keeps all the tokens
  /// of a step that `chunk_size` has cut up, so that the step can be undone as one. A call that
  /// would not fit otherwise frees these spare tokens in the whole cache; `pages_needed` and the
  /// `can_` calls count on that.
  Index slack = 0;
  /// Whether densely written memory moves to huge pages, which are faster to read.
  bool huge_pages = true;
  /// The number of live sequences that `bytes` and `bytes_for` assume, as each sequence's exact
  /// tokens lie outside the pages. It does not limit how many can be created.
  Index sequences = 1;
};

}  // namespace kvattn

namespace kvattn::detail::inline KVATTN_ABI {

inline PlacedLayer place_paged(const StoreSpec& keys, const StoreSpec& values, const Shape& shape,
                               const PagedSize& size) {
  check_range("size.pages", size.pages, 1, INT32_MAX);
  check_page_size("size.page_size", size.page_size);
  check_range("size.window", size.window, 0);
  check_range("size.keep_first", size.keep_first, 0);
  check_range("size.slack", size.slack, 0);
  check_range("size.sequences", size.sequences, 0);
  if (const Index least = freeing_multiple(*keys.info, *values.info); size.page_size < least) {
    fail({"size.page_size is ", size.page_size, "; ", name_exact_store(*keys.info, *values.info),
          " need pages of ", least, " tokens or more"});
  }
  return {keys, values, shape, size.pages, size.page_size};
}

}  // namespace kvattn::detail::inline KVATTN_ABI

namespace kvattn::inline KVATTN_ABI {

/// One layer's paged cache, whose formats and layouts are run-time values. The caller names the
/// sequences, and an id that is not live is an ArgumentError. Any call that throws has changed
/// nothing. It can be moved, and cloned.
///
/// An append allocates only in these cases:
///
/// - A sequence outgrows its page table. That starts with room for 2,048 pages, or for 16 once 256
///   sequences are live, and then doubles. It takes 4 bytes a page, which `bytes()` leaves out.
/// - Almost no page is free, so that the append must count the shared pages that it would free. On
///   Windows it always counts them.
/// - A batch has more than 64 sequences whose ids do not rise. The calling thread then sorts them
///   in a buffer of 24 bytes for each, which it keeps.
///
/// `create` and `fork` allocate a sequence's f16 tokens, and `reorder` copies them in place.
/// `release` gives their memory back to the system. But to keep forks quick, the cache holds on to
/// that of as many released sequences as it has live ones, up to four.
class AnyPagedCache : public detail::CacheCalls<AnyPagedCache> {
 public:
  AnyPagedCache(const detail::StoreSpec& keys, const detail::StoreSpec& values, const Shape& shape,
                const PagedSize& size)
      : AnyPagedCache(detail::place_paged(keys, values, shape, size), size) {}

  /// The bytes of storage when full, for the greater of `size.sequences` and the live sequences.
  Index bytes() const {
    return memory_bytes() + exact_bytes_ * detail::greater(counted_sequences_, sequences());
  }
  Index pages() const { return keys().slots; }
  Index page_size() const { return keys().tokens; }
  Index window() const { return retention().window; }
  Index keep_first() const { return retention().keep_first; }
  Index slack() const { return retention().slack; }
  Index free_pages() const { return memory_bytes() == 0 ? 0 : table_.counts().free(); }
  /// The number of pages that more than one sequence holds.
  Index shared_pages() const { return table_.counts().shared_pages(); }

  /// The number of pages that releasing a sequence would free: those that it alone holds.
  Index pages_held(Index sequence) const { return table_.pages_held(sequence); }

  /// The number of live sequences.
  Index sequences() const { return std::ssize(table_.sequences()); }
  bool contains(Index sequence) const { return table_.contains(sequence); }

  /// Valid until the cache is next changed.
  CacheView view() const {
    return view_with({}, {{}, true, table_.sequences(), table_.retention()});
  }

  /// Starts an empty sequence, under any id that is not live.
  void create(Index sequence) {
    exact_.reserve_one();
    detail::NamedSequence& added = table_.create(sequence);
    added.exact = exact_.take();
  }
  void release(Index sequence) { exact_.give_back(table_.release(sequence)); }

  /// Starts `to` as a copy of `from`. They share pages, until an append writes to one.
  void fork(Index from, Index to) {
    exact_.reserve_one();
    detail::NamedSequence& added = table_.fork(from, to);
    added.exact = exact_.take();
    copy_exact(added, table_.sequences().find(from));
  }

  /// Makes `sequences[i]` a fork of `parents[i]`, for all i at once, as a beam search does after a
  /// step. A parent may be the id of any live sequence.
  void reorder(detail::List<Index> sequences, detail::List<Index> parents) {
    table_.reorder(sequences, parents, [&](auto& to, const auto& from) { copy_exact(to, from); });
  }

  /// The free pages that an append would use up: new pages and copies of those that forks share,
  /// minus those that it frees first. Throws ArgumentError if the batch itself is invalid.
  Index pages_needed(detail::Batch batch) const {
    detail::count_appended_rows(batch);
    return table_.needs().of_append(batch);
  }
  Index pages_needed(Index sequence, Index tokens) const {
    return pages_needed({{sequence, tokens}});
  }

  /// Frees every page that the window and the slack do not need. An append frees less, as it keeps
  /// the tokens that its own queries see and those needed to undo it.
  void trim(Index sequence) { table_.trim(sequence); }

  /// Enlarges the pool to a total of `pages`. It copies the tokens to new memory.
  void grow(Index pages) {
    detail::check_range("the number of pages to grow to", pages, this->pages(), INT32_MAX);
    if (pages > this->pages()) *this = copy_with(pages);
  }

  /// Gives the memory of free pages, and of all tokens that were cut, back to the system. It
  /// takes time in proportion to the cache's contents.
  void shrink() {
    detail::check_view(view());
    discard_all_but(table_.used_tokens().span());
    exact_.discard_spares();
  }

  /// Its sequences have the same ids, and share pages just as these do.
  AnyPagedCache clone() const { return copy_with(pages()); }

 private:
  friend CacheCalls;
  friend detail::Appending<AnyPagedCache>;
  friend detail::Replacement;

  AnyPagedCache(const detail::PlacedLayer& layer, const PagedSize& size)
      : CacheCalls(layer, 0, size.huge_pages),
        table_(size.pages, size.page_size, {size.window, size.keep_first, size.slack}),
        exact_(layer.exact_keys + layer.exact_values),
        exact_bytes_(layer.exact_keys + layer.exact_values),
        counted_sequences_(size.sequences) {}

  KVATTN_COLD AnyPagedCache copy_with(Index pages) const {
    detail::check_view(view());
    AnyPagedCache copy(key_spec(), value_spec(), shape(),
                       {pages, page_size(), window(), keep_first(), slack(), wants_huge_pages(),
                        counted_sequences_});
    copy.table_.assign(table_);
    for (const detail::NamedSequence& from : table_.sequences()) {
      copy.exact_.reserve_one();
      detail::NamedSequence& to = copy.table_.sequences().find(from.id);
      to.exact = copy.exact_.take();
      copy_exact(to, from);
    }
    copy.copy_from(*this, table_.used_tokens().span());
    return copy;
  }

  void copy_exact(const detail::NamedSequence& to, const detail::NamedSequence& from) const {
    if (exact_bytes_ == 0) return;
    detail::copy_exact_tokens(view(), to.exact, from.exact, from.extent.length, from.history);
  }

  const detail::Extent& extent(Index sequence) const { return table_.extent(sequence); }
  const detail::Retention& retention() const { return table_.retention(); }
  bool has_room(detail::Batch batch) const {
    return table_.needs().fits(batch, detail::Keeping::promised);
  }
  void announce(Index sequence, Index end) const { table_.announce(sequence, end); }
  detail::Range freed_by(const Request& request) const { return table_.freed_by(request); }
  detail::History& cut(Index sequence, Index length) { return table_.truncate(sequence, length); }

  [[noreturn]] void refuse_append(detail::Batch batch, Index tokens) const {
    detail::fail<CapacityError>({"cannot append ", tokens, " tokens; they need ",
                                 table_.needs().of_append(batch), " pages, and ", free_pages(),
                                 " of ", pages(), " are free"});
  }

  /// Claims memory for the free pages that are next to be taken, as many as `count()` says. Pages
  /// that a call frees are taken before those, and need nothing.
  template <class Count>
  void claim_upcoming(Count count) {
    if (detail::os::claims_on_touch) return;
    for (Index n = detail::lesser(count(), free_pages()); n-- > 0;) {
      claim_memory({table_.counts().upcoming(n), {0, page_size()}});
    }
  }

  void lengthen(detail::Batch batch) {
    claim_upcoming([&] { return table_.needs().of_append(batch); });
    table_.append(batch, PageCopier{*this});
  }

  bool has_room(Index sequence, const detail::Edit& edit, const detail::Extent& after) const {
    return table_.needs().can_take(table_.page_edit(sequence, edit, after).pages_needed(),
                                   {sequence});
  }

  template <class Write>
  void edit(Index sequence, const detail::Edit& edit, const detail::Extent& after, Write write) {
    claim_upcoming([&] { return table_.page_edit(sequence, edit, after).pages_needed(); });
    table_.edit(sequence, edit, after, PageCopier{*this}, write);
  }

  struct PageCopier {
    const AnyPagedCache& cache;

    void operator()(Index to, Index from, Index tokens) const {
      detail::copy_page({cache.keys(), cache.values()}, to, from, tokens);
    }
  };

  detail::PageTable table_;
  detail::ExactPool exact_;
  Index exact_bytes_;  // for each sequence
  Index counted_sequences_;
};

/// An `AnyPagedCache` whose stores are named as types. Construction reserves the storage and
/// touches none of it. Throws ArgumentError for a shape that the formats cannot hold, and
/// CapacityError if the system refuses the memory.
template <detail::StoreType Keys, detail::ValueStoreType Values = Keys>
class PagedCache : public AnyPagedCache {
 public:
  PagedCache(const Shape& shape, const PagedSize& size)
      : AnyPagedCache(Keys::key_spec(), detail::value_spec<Keys, Values>(), shape, size) {}

  /// What `bytes()` would be, without making the cache.
  static Index bytes_for(const Shape& shape, const PagedSize& size) {
    return detail::place_paged(Keys::key_spec(), detail::value_spec<Keys, Values>(), shape, size)
        .bytes(size.sequences);
  }

  PagedCache clone() const { return PagedCache(AnyPagedCache::clone()); }

 private:
  explicit PagedCache(AnyPagedCache&& cache) : AnyPagedCache(std::move(cache)) {}
};

}  // namespace kvattn::inline KVATTN_ABI
