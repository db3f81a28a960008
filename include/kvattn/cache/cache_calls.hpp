// The short forms of the calls that dense and paged caches share.
#pragma once

#include <kvattn/cache/storage.hpp>
#include <kvattn/view/read.hpp>
#include <kvattn/view/write.hpp>

namespace kvattn::detail::inline KVATTN_ABI {

/// `Cache` has `view` and `length`, an `append` and a `can_append` for batches, and `cut`, which
/// changes a length and nothing that is stored.
template <class Cache>
class CacheCalls : public Storage {
 public:
  /// Appends all the rows to one sequence.
  void append(Index sequence, const ConstRows& keys, const ConstRows& values,
              ExecutorRef executor = {}) {
    static_cast<Cache*>(this)->append({{sequence, keys.tokens}}, keys, values, executor);
  }

  /// For values that are `SharedWithKeys`.
  void append(Index sequence, const ConstRows& keys, ExecutorRef executor = {}) {
    append(sequence, keys, ConstRows{}, executor);
  }
  void append(Batch batch, const ConstRows& keys, ExecutorRef executor = {}) {
    static_cast<Cache*>(this)->append(batch, keys, ConstRows{}, executor);
  }

  bool can_append(Index sequence, Index tokens) const {
    return static_cast<const Cache*>(this)->can_append({{sequence, tokens}});
  }

  /// Keeps a sequence's first `length` tokens. It needs no room.
  void truncate(Index sequence, Index length) {
    Cache& cache = *static_cast<Cache*>(this);
    const Index longer = cache.length(sequence);
    cache.cut(sequence, length);
    refill_exact_runs(cache.view(), sequence, longer);
  }

  /// Fills the rows with what is stored from position `first` on, dequantized.
  void read(Index sequence, Index first, const Rows& keys, const Rows& values = {}) const {
    kvattn::read(static_cast<const Cache*>(this)->view(), sequence, first, keys, values);
  }

 protected:
  using Storage::Storage;

  /// The end of an append, when the sequences are longer already. Only the executor can throw.
  void write_or_undo(const Writer& writer, const CacheView& view, Batch batch) {
    struct Undo {
      Cache& cache;
      std::span<const Request> requests;
      ~Undo() {  // NOLINT(bugprone-exception-escape): an append can always be undone
        for (const Request& request : requests) {
          cache.cut(request.sequence, cache.length(request.sequence) - request.queries);
        }
      }
    } undo{*static_cast<Cache*>(this), batch};
    for (const Request& request : batch) {
      const Index length = undo.cache.length(request.sequence);
      expect_tokens(view, request.sequence, {length - request.queries, length});
    }
    writer.write(view, batch);
    undo.requests = {};
  }
};

}  // namespace kvattn::detail::inline KVATTN_ABI
