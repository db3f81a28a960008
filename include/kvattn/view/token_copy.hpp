// Copies a sequence's tokens to another view of the same shape, and converts them if it must.
#pragma once

#include <kvattn/view/guard.hpp>
#include <kvattn/view/tails.hpp>

namespace kvattn::detail::inline KVATTN_ABI {

class TokenCopy {
 public:
  /// What to do with a value that is a little too large for f16, as the top code's may be.
  enum class Overflow { refuse, clamp };

  /// Checks the tokens of the `extent` that the target is to have. Throws ArgumentError.
  TokenCopy(const CacheView& from, const SequenceMap& source, const CacheView& to,
            const Extent& extent, Overflow overflow = Overflow::refuse)
      : from_(from),
        to_(to),
        source_(source),
        extent_(extent),
        clamps_(overflow == Overflow::clamp) {
    const simd::DefaultFloatMode mode;
    decoded_.zero(greater(to_.keys.info->stripe(), to_.values.info->stripe()) *
                  greater(from_.keys.geometry().dim, from_.values.geometry().dim));
    check_values("keys", to_.keys, from_.keys);
    if (!to_.values.is_shared_with_keys()) check_values("values", to_.values, from_.values);
  }

  /// For a sequence that has that extent. It cannot fail.
  void write(Index id) const {
    const simd::DefaultFloatMode mode;
    const SequenceMap target = find_sequence(to_, id);
    // What is converted is encoded for the first time, so the history comes afterwards.
    *target.history = {};
    for (const auto side : {&CacheView::keys, &CacheView::values}) {
      const Runs from(from_.*side, source_);
      const Runs to(to_.*side, target);
      for (const Run& run : to.stored()) {
        for (const Range tokens : run.blocks_of(target.extent)) copy(run, from, tokens);
      }
    }
    *target.history = history();
    copy_pins({to_.keys, target}, {from_.keys, source_});
  }

 private:
  static bool keeps_bits(const StoreView& to, const StoreView& from) {
    return to.format() == from.format() && to.geometry().dim == from.geometry().dim;
  }

  /// The source's, without what only its own formats have.
  History history() const {
    const History& own = *source_.history;
    if (keeps_bits(to_.keys, from_.keys)) return own;
    return {own.first_moved, own.first_cut, own.decoded_end};
  }

  static void copy_pins(const Runs& to, const Runs& from) {
    for (Index i = 0; i < to.pins(); ++i) {
      const Run pin = to.pin(i);
      for_held_tokens(pin, pin.holds, [&](Index position, Index head) {
        from.recall(position, head, pin.row(position, head));
      });
    }
  }

  /// Decodes one head of a token into place number `into` of `decoded_`.
  Row decode(const Runs& from, Index position, Index head, Index into = 0) const {
    const Row row = float_row(&decoded_[into * from.dim()]);
    from.read(position, head, row);
    for (Index d = 0; clamps_ && d < from.dim(); ++d) {
      float& x = decoded_[into * from.dim() + d];
      x = x > F16Traits::largest ? F16Traits::largest : x;
      x = x < -F16Traits::largest ? -F16Traits::largest : x;
    }
    return row;
  }

  /// The same for a token that may be freed, in a tile that has others. One of those stands in for
  /// it, and so leaves the tile's scales as they would be.
  Row decode_or_stand_in(const Runs& from, Index position, Index head, Index into) const {
    const auto [length, freed] = extent_;
    if (!freed.contains(position)) return decode(from, position, head, into);
    const bool has_later = freed.end < length && freed.end / tile_tokens == position / tile_tokens;
    if (has_later || freed.first > 0) {
      return decode(from, has_later ? freed.end : freed.first - 1, head, into);
    }
    float* const zeros = &decoded_[into * from.dim()];
    std::memset(zeros, 0, to_size(from.dim()) * sizeof(float));
    return float_row(zeros);
  }

  /// Refuses values that `append` would refuse, as the source may be the caller's memory.
  void check_values(const char* name, const StoreView& to, const StoreView& from) const {
    const bool same_bits = keeps_bits(to, from);
    if (same_bits && from.guard == nullptr) return;  // an owning cache has checked its values
    const Runs runs(from, source_);
    for (const Range tokens : extent_.held()) {
      for (Index i = tokens.first * from.heads; i < tokens.end * from.heads; ++i) {
        const Index t = i / from.heads;
        const Index head = i % from.heads;
        const Flaws flaws =
            same_bits
                ? token_flaws(from, runs.at(t).token_at(t, head))
                : Flaws{!kernels().is_within(decode(runs, t, head), to.dim(), to.info->largest)};
        if (flaws.negative) {
          fail({"cannot copy the ", name, " of token ", t, ", head ", head, "; a ", to.info->name,
                " scale must not be negative"});
        }
        if (!flaws.not_finite) continue;
        fail({"cannot copy the ", name, " of token ", t, ", head ", head, "; ", to.info->name,
              " takes finite values of magnitude up to ", to.info->largest});
      }
    }
  }

  /// Finds the match of `to`: a source run of the same format and exactness that holds the block at
  /// `position`. Returns null if there is none.
  const Run* find_match(const Run& to, const Runs& from, Index position) const {
    for (const Run& run : from.all()) {
      if (run.is_exact() != to.is_exact() || !keeps_bits(*to.store, *run.store)) continue;
      for (const Range tokens : run.blocks_of(source_.extent)) {
        if (tokens.contains(position)) return &run;
      }
    }
    return nullptr;
  }

  /// Copies each block bit for bit if it has a match, and otherwise decodes and re-encodes it.
  void copy(const Run& to, const Runs& from, Range tokens) const {
    for (Index first = tokens.first; first < tokens.end; first += block_tokens) {
      const Run* const match = find_match(to, from, first);
      for (Index head = 0; match != nullptr && head < to.store->heads; ++head) {
        copy_block(to.block(first, head), match->block(first, head), tokens.end - first);
      }
      for (Index t = first; match == nullptr && t < lesser(first + block_tokens, tokens.end); ++t) {
        to.write(t, {0, to.store->heads}, [&](Index at, Index head) {
          return decode_or_stand_in(from, at, head, at % to.stripe);
        });
      }
    }
  }

  CacheView from_;
  CacheView to_;
  SequenceMap source_;
  Extent extent_;
  bool clamps_;
  Buffer<float> decoded_;
};

}  // namespace kvattn::detail::inline KVATTN_ABI
