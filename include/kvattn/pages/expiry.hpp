// Which of a sequence's tokens a sliding window frees, and when.
//
// A cache promises the window, the slack, and enough to undo the last append. It keeps *spare*
// tokens beyond those, for rollbacks, and gives up all of them when its pool is short.
#pragma once

#include <kvattn/view/named_sequences.hpp>

namespace kvattn::detail::inline KVATTN_ABI {

enum class Keeping { promised, spare };

struct Expiry {
  Retention retention;
  Index page_size;

  /// The extent of a sequence that no append is changing. It frees tokens by some `multiple`.
  Extent at_rest(const Extent& extent, Index multiple, Keeping keeping) const {
    return expired(extent, extent.length - slack(keeping), multiple);
  }

  Extent without_spare(const NamedSequence& sequence) const {
    return expired(sequence.extent, sequence.rollback.shortest, page_size);
  }

  /// The extent after an append of so many `tokens` has freed old ones, and before it adds them.
  Extent before_append(const NamedSequence& sequence, Index tokens, Keeping keeping) const {
    const Rollback next = after_append(sequence, tokens);
    const Index spare = lesser(next.step.first, sequence.extent.length + tokens - slack(keeping));
    return expired(sequence.extent, keeping == Keeping::spare ? spare : next.shortest, page_size);
  }

  Rollback after_append(const NamedSequence& sequence, Index tokens) const {
    const Index length = sequence.extent.length;
    const auto& [shortest, step, announced] = sequence.rollback;
    const Index end = announced.end;
    const bool is_next_round = end == step.end && step.contains(length);
    return {greater(shortest, lesser(length, length + tokens - retention.slack)),
            is_next_round ? step : Range{length, end}};
  }

 private:
  /// With no slack given, as many tokens are spare as a tail gives back without loss.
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
