// An append in its stages: checking, making room, and writing. It is undone unless it is finished.
#pragma once

#include <kvattn/view/tails.hpp>
#include <kvattn/view/write.hpp>

namespace kvattn::detail::inline KVATTN_ABI {

/// It refers to its arguments. cache_calls.hpp lists what `Cache` provides.
template <class Cache>
class Appending {
 public:
  /// Checks the batch, the rows and the room, and changes nothing.
  // NOLINTNEXTLINE(clang-analyzer-optin.cplusplus.UninitializedObject): it misses the writer
  Appending(Cache& cache, Batch batch, const ConstRows& keys, const ConstRows& values,
            ExecutorRef executor)
      : cache_(cache),
        batch_(batch),
        view_(cache.view()),
        writer_(view_, keys, values, count_tokens(), executor) {}
  Appending(const Appending&) = delete;
  Appending& operator=(const Appending&) = delete;

  ~Appending() {  // NOLINT(bugprone-exception-escape): an append can always be undone
    for (const Request& request : unfinished_) {
      const Index longer = cache_.length(request.sequence);
      cache_.cut(request.sequence, longer - request.queries);
      if (has_written_ && request.queries <= tile_tokens) {
        mend_after_cut(view_, find_sequence(view_, request.sequence), longer);
      }
    }
  }

  const CacheView& view() const { return view_; }

  Range freed_by(const Request& request) const { return cache_.freed_by(request); }

  /// Makes the sequences longer, or throws CapacityError.
  void lengthen() {
    cache_.lengthen(batch_);
    unfinished_ = batch_;
    for (const Request& request : batch_) {
      const Index end = cache_.length(request.sequence);
      cache_.expect_tokens(view_, request.sequence, {end - request.queries, end});
    }
  }

  /// As `Writer::write`. If anything may throw afterwards, the caller must be ready to restore the
  /// exact tokens of each request of more than 64 tokens, as its tail will have let go of them.
  void write(std::span<const Range> parts = {}) {
    writer_.write(view_, batch_, {}, parts);
    has_written_ = true;
  }

  void finish() { unfinished_ = {}; }

 private:
  Index count_tokens() const {
    const Index tokens = count_appended_rows(batch_);
    if (!cache_.has_room(batch_)) cache_.refuse_append(batch_, tokens);
    return tokens;
  }

  Cache& cache_;
  Batch batch_;
  CacheView view_;
  Writer writer_;
  std::span<const Request> unfinished_ = {};
  bool has_written_ = false;
};

}  // namespace kvattn::detail::inline KVATTN_ABI
