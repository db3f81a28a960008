// Copies a sequence from any cache or view into any cache.
#pragma once

#include <kvattn/cache/cache_ref.hpp>
#include <kvattn/view/guard.hpp>

namespace kvattn::detail::inline KVATTN_ABI {

class SequenceCopy {
 public:
  SequenceCopy(const CacheView& from, Index source, const CacheRef& to, Index target)
      : from_(from),
        to_(Replacement::view_for_writing(to, target)),
        source_(checked_source(source)),
        target_(target),
        // The caller's own pages need hold no more than the cache promises to keep.
        replacement_(to, target, source_.extent,
                     has_tables(from) ? Keeping::promised : Keeping::spare,
                     is_one_cache() ? source : target) {
    for (const Range tokens : replacement_.extent().held()) check_held(from_, source_, tokens);
  }

  std::string shortage() const { return is_itself() ? "" : replacement_.shortage(); }

  void run() {
    if (is_itself()) {
      if (!to_.owner.paged) replacement_.apply(history());  // the view may give it another length
      return;
    }
    prepare();
    apply();
  }

  /// The two halves of `run`, for another sequence than the source. Only the first can fail.
  void prepare() {
    if (const std::string cause = shortage(); !cause.empty()) {
      fail<CapacityError>({"cannot copy sequence ", source_.id, "; ", cause});
    }
    const simd::DefaultFloatMode mode;
    decoded_.zero(greater(to_.keys.info->stripe(), to_.values.info->stripe()) *
                  greater(from_.keys.geometry().dim, from_.values.geometry().dim));
    check_values("keys", to_.keys, from_.keys);
    if (!to_.values.is_shared_with_keys()) check_values("values", to_.values, from_.values);
    replacement_.prepare();
  }

  /// In place of refusing a key that is a little too large for f16, as the top code's may be.
  void clamp_keys() { clamps_ = true; }

  void apply() const {
    const simd::DefaultFloatMode mode;
    // What is converted is encoded for the first time, so the history comes afterwards.
    replacement_.apply({});
    const SequenceMap target = find_sequence(to_, target_);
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
  SequenceMap checked_source(Index source) const {
    check_view(from_);
    const auto shape = [](const CacheView& view) {
      return describe_shape(view.keys.heads, view.keys.geometry().dim, view.values.dim());
    };
    if (from_.keys.heads != to_.keys.heads || from_.keys.dim() != to_.keys.dim() ||
        from_.values.dim() != to_.values.dim()) {
      fail({"cannot copy from ", shape(from_), " to ", shape(to_), "; the shapes must agree"});
    }
    if (to_.values.is_shared_with_keys() && !from_.values.is_shared_with_keys()) {
      fail({"cannot copy values of their own to a cache that shares its values with its keys"});
    }
    const SequenceMap map = find_sequence(from_, source);
    if (!to_.owner.retention.is_met_by(map.extent)) {
      fail({"cannot copy sequence ", source, "; ", describe_lack(map.extent, to_.owner.retention)});
    }
    return map;
  }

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

  bool is_one_cache() const { return from_.keys.planes.codes == to_.keys.planes.codes; }
  bool is_itself() const { return is_one_cache() && source_.id == target_; }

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
    const auto [length, freed] = replacement_.extent();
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
    for (const Range tokens : replacement_.extent().held()) {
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
  Index target_;
  Replacement replacement_;
  Buffer<float> decoded_;
  bool clamps_ = false;
};

}  // namespace kvattn::detail::inline KVATTN_ABI

namespace kvattn::inline KVATTN_ABI {

/// Replaces the sequence `target` of `to` with the tokens of `source` in a cache or view of the
/// same shape. Keys and values are each copied bit for bit if the formats agree, and are otherwise
/// decoded and re-encoded. Throws CapacityError or ArgumentError, having changed nothing.
template <detail::Viewable Cache>
void copy_sequence(const Cache& from, Index source, CacheRef to, Index target) {
  detail::SequenceCopy(from.view(), source, to, target).run();
}

/// Whether `to` has room for that `copy_sequence` call.
template <detail::Viewable Cache>
bool can_copy_sequence(const Cache& from, Index source, CacheRef to, Index target) {
  return detail::SequenceCopy(from.view(), source, to, target).shortage().empty();
}

}  // namespace kvattn::inline KVATTN_ABI
