// The calls that dense and paged caches share: append, truncate, erase, keep and read.
#pragma once

#include <kvattn/cache/appending.hpp>
#include <kvattn/cache/layer_edit.hpp>
#include <kvattn/cache/storage.hpp>
#include <kvattn/view/read.hpp>

namespace kvattn::detail::inline KVATTN_ABI {

class Replacement;

/// The base of both caches. `Cache` provides `view()` and these, which may be private:
///
///   extent(sequence), retention()   the tokens that a sequence holds, and those it must keep
///   has_room(batch)                 whether an append fits
///   refuse_append(batch, tokens)    throws the CapacityError for one that does not
///   lengthen(batch)                 makes the sequences longer, without writing their tokens; or
///                                   throws CapacityError
///   freed_by(request)               what a window will have freed after an append
///   announce(sequence, end)         notes that the next append is a chunk of a step up to `end`
///   cut(sequence, length)           makes one shorter, changes no stored token, and returns its
///                                   history
///   has_room(id, edit, extent)      whether an edit fits that results in that extent
///   edit(id, edit, extent, write)   gives a sequence the extent, and calls `write(old_pages, end)`
///                                   for its tokens up to `end`; or throws CapacityError
template <class Cache>
class CacheCalls : public Storage {
 public:
  /// The number of tokens, including any that a sliding window has freed.
  Index length(Index sequence) const { return cache().extent(sequence).length; }

  /// Appends each request's `queries` tokens to its sequence, which the batch may name only once.
  /// Keys and values are [tokens of all requests][heads][dim]. Throws CapacityError if a dense
  /// sequence lacks room or the pages run out, and ArgumentError for a wrong shape or a value that
  /// the format cannot hold.
  KVATTN_NOINLINE void append(Batch batch, const ConstRows& keys, const ConstRows& values,
                              ExecutorRef executor = {}) {
    Appending<Cache> appending(cache(), batch, keys, values, executor);
    appending.lengthen();
    appending.write();
    appending.finish();
  }

  /// Appends all the tokens to one sequence.
  void append(Index sequence, const ConstRows& keys, const ConstRows& values,
              ExecutorRef executor = {}) {
    append({{sequence, keys.tokens}}, keys, values, executor);
  }

  /// These two take keys only, for a cache with `SharedWithKeys` or `NoValues`.
  void append(Index sequence, const ConstRows& keys, ExecutorRef executor = {}) {
    append(sequence, keys, ConstRows{}, executor);
  }
  void append(Batch batch, const ConstRows& keys, ExecutorRef executor = {}) {
    append(batch, keys, ConstRows{}, executor);
  }

  /// Whether there is room to append each request's `queries` tokens. Throws ArgumentError if the
  /// batch itself is invalid.
  bool can_append(Batch batch) const {
    count_appended_rows(batch);
    return cache().has_room(batch);
  }
  bool can_append(Index sequence, Index tokens) const { return can_append({{sequence, tokens}}); }

  /// For an engine that runs a `Plan` itself: how many of a prompt's next `tokens` to append and
  /// attend for at once. That is all of them, or at most 64 with an f16 tail.
  Index chunk_size(Index sequence, Index tokens) const {
    check_range("the number of tokens", tokens, 0);
    const Index first_seen = length(sequence) + 1;
    if (!has_tails(cache().view())) return tokens;
    cache().announce(sequence, first_seen - 1 + tokens);
    return lesser(tokens, tile_tokens - first_seen % tile_tokens);
  }

  /// False if the sequence has fewer than `tokens`, or would then need some that were freed.
  bool can_truncate(Index sequence, Index tokens) const {
    return detail::can_truncate(cache().extent(sequence), cache().retention(), tokens);
  }

  /// Keeps only the first `tokens` of a sequence. It needs no free room in the cache. With an f16
  /// tail, a cut of more than 64 tokens costs some accuracy, which view/history.hpp bounds.
  void truncate(Index sequence, Index tokens) {
    const Index longer = length(sequence);
    History& history = cache().cut(sequence, tokens);
    if (keys().has_exact_tokens() || values().has_exact_tokens()) {
      const CacheView view = cache().view();
      mend_after_cut(view, find_sequence(view, sequence), longer);
    } else if (tokens < longer) {
      history.cut(tokens);  // all that mending would do, without the cost of a view
    }
  }

  /// Removes the tokens from `first` up to `end`, and moves the later ones up. Throws
  /// ArgumentError if the cache does not hold the window that results or would round its keys a
  /// third time, and CapacityError if it lacks the pages to leave forks undisturbed.
  ///
  /// By-channel and compact keys that move are rounded once more, unless they are among the last 64
  /// or move by whole tiles. Up to two such tiles are pinned, and that is never refused. With more,
  /// the edit is refused if two or more of them have keys that an earlier edit rounded again. Older
  /// tokens that move into the f16 tokens are only as accurate as their codes.
  ///
  /// An edit may reach into tokens that a window has freed, or remove them all. If it moves them,
  /// their range is rounded outward to blocks of 16, or to tiles of 64 in a format with a tail. It
  /// is refused if that range reaches the window or the `keep_first` tokens or, in a cache without
  /// a window, any token that was held.
  ///
  /// It takes a free page for each page that tokens move into, if a fork shares that page or a
  /// window had freed it. The pages that it drops become free only afterwards.
  void erase(Index sequence, Index first, Index end) {
    apply(sequence, Edit::erasing(length(sequence), first, end));
  }

  /// Of the tokens from `first` on, keeps only those at some rising `positions`, and moves them up.
  /// Throws as `erase` does.
  void keep(Index sequence, Index first, List<Index> positions) {
    apply(sequence, Edit::keeping(length(sequence), first, positions));
  }

  /// Whether that call would succeed. These throw ArgumentError for a wrong position.
  bool can_erase(Index sequence, Index first, Index end) const {
    return can_apply(sequence, Edit::erasing(length(sequence), first, end));
  }
  bool can_keep(Index sequence, Index first, List<Index> positions) const {
    return can_apply(sequence, Edit::keeping(length(sequence), first, positions));
  }

  /// Fills `keys` and `values` with the stored tokens from position `first` on, dequantized. `Half`
  /// rows may overflow: for a value within one quantization step of 65,504, and for a compact head
  /// full of such values, which may read back at nearly twice that.
  void read(Index sequence, Index first, const Rows& keys, const Rows& values = {}) const {
    kvattn::read(cache().view(), sequence, first, keys, values);
  }

 protected:
  using Storage::Storage;

 private:
  bool can_apply(Index sequence, const Edit& edit) const {
    if (!edit.moves_tokens()) return can_truncate(sequence, edit.length);
    const CacheView view = cache().view();
    const LayerEdit layer(view, sequence, edit);
    return layer.is_allowed() && cache().has_room(sequence, edit, layer.after());
  }

  /// A truncation that is remembered as an edit.
  void drop_last(Index sequence, Index tokens) {
    if (tokens == length(sequence)) return;
    truncate(sequence, tokens);
    Index& first_moved = find_sequence(cache().view(), sequence).history->first_moved;
    if (tokens > 0) first_moved = lesser(first_moved, tokens);
  }

  KVATTN_NOINLINE void apply(Index sequence, const Edit& edit) {
    if (!edit.moves_tokens()) return drop_last(sequence, edit.length);
    const CacheView view = cache().view();
    const LayerEdit layer(view, sequence, edit);
    layer.check();
    const Loan<EditScratch> scratch;
    scratch->reserve(view);
    cache().edit(sequence, edit, layer.after(), [&](const Page* old_pages, Index written_end) {
      for (const Range held : layer.after().held()) {
        expect_tokens(view, sequence, held.within({edit.first, written_end}));
      }
      layer.write(view, *scratch, old_pages, written_end);
    });
  }

  Cache& cache() { return static_cast<Cache&>(*this); }
  const Cache& cache() const { return static_cast<const Cache&>(*this); }
};

}  // namespace kvattn::detail::inline KVATTN_ABI
