// Which of a sequence's tokens a sliding window frees, and when.
#pragma once

#include <kvattn/view/named_sequences.hpp>

namespace kvattn::detail::inline KVATTN_ABI {

enum class Keeping {
  least,  // what the cache promises: the window, the slack, and enough to undo the last append
  spare   // more for rollbacks, which gives way when the pool is short
};

struct Expiry {
  Retention retention;
  Index page_size;
  bool has_rounds;  // whether `chunk_size` cuts a step into several appends

  /// The extent of a sequence that no append is changing. It frees tokens by some `multiple`.
  Extent at_rest(const Extent& extent, Index multiple, Keeping keeping) const {
    return expired(extent, extent.length - slack(keeping), multiple);
  }

  /// The extent after an append of so many `tokens` has freed old ones, and before it adds them.
  Extent before_append(const NamedSequence& sequence, Index tokens, Keeping keeping) const {
    const Index length = sequence.extent.length;
    const Index undone = keeping == Keeping::spare ? step_start(sequence, tokens) : length;
    return expired(sequence.extent, lesser(undone, length + tokens - slack(keeping)), page_size);
  }

  /// The length to which undoing an append goes back. One that starts where `chunk_size` ends a
  /// round is taken to be the next round of the same step.
  Index step_start(const NamedSequence& sequence, Index tokens) const {
    const Index length = sequence.extent.length;
    const bool is_round = has_rounds && tokens <= tile_tokens && (length + 1) % tile_tokens == 0;
    return is_round ? lesser(sequence.step_start, length) : length;
  }

 private:
  /// With no slack given, as many tokens can be taken back as a tail gives back without loss.
  Index slack(Keeping keeping) const {
    return retention.slack == 0 && keeping == Keeping::spare ? tile_tokens : retention.slack;
  }

  /// Frees the tokens that are outside the window at every length from `shortest` up.
  Extent expired(const Extent& extent, Index shortest, Index multiple) const {
    Range freed{round_up(retention.keep_first, multiple),
                round_down(shortest - retention.window, multiple)};
    if (retention.window == 0 || freed.empty()) return extent;
    if (!extent.freed.empty()) {
      freed = {lesser(freed.first, extent.freed.first), greater(freed.end, extent.freed.end)};
    }
    return {extent.length, freed};
  }
};

}  // namespace kvattn::detail::inline KVATTN_ABI
