// Copies a sequence from any cache or view into any cache.
#pragma once

#include <kvattn/cache/cache_ref.hpp>

namespace kvattn::detail::inline KVATTN_ABI {

class SequenceCopy {
 public:
  SequenceCopy(const CacheView& from, Index source, const CacheRef& to, Index target)
      : from_(from),
        to_(Replacement::view_for_writing(to, target)),
        source_(checked_source(source)),
        target_(target),
        replacement_(to, target, source_.extent) {
    for (const Range tokens : replacement_.extent().held()) check_held(from_, source_, tokens);
  }

  std::string shortage() const { return is_itself() ? "" : replacement_.shortage(); }

  void run() {
    if (is_itself()) {
      if (!to_.ledger.paged) replacement_.commit();  // the view may give it another length
      return;
    }
    if (const std::string cause = shortage(); !cause.empty()) {
      fail<CapacityError>({"cannot copy sequence ", source_.id, "; ", cause});
    }
    const simd::DefaultFloatMode mode;
    rows_.zero((to_.keys.is_by_channel() ? tile_tokens : 1) *
               greater(from_.keys.geometry().dim, from_.values.geometry().dim));
    for (const Range tokens : replacement_.extent().held()) {
      check_values("keys", to_.keys, from_.keys, tokens);
      if (!to_.values.is_shared()) check_values("values", to_.values, from_.values, tokens);
    }
    replacement_.prepare();
    replacement_.commit();
    const SequenceMap target = find_sequence(to_, target_);
    for (const Range tokens : replacement_.extent().held()) {
      if (!to_.keys.is_by_channel()) copy(to_.keys, target, from_.keys, tokens);
      if (!to_.values.is_shared()) copy(to_.values, target, from_.values, tokens);
    }
    if (to_.keys.is_by_channel()) copy_channels(target);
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
    if (to_.values.is_shared() && !from_.values.is_shared()) {
      fail({"cannot copy values of their own to a cache that shares its values with its keys"});
    }
    const SequenceMap map = find_sequence(from_, source);
    if (!to_.ledger.retention.is_met_by(map.extent)) {
      fail(
          {"cannot copy sequence ", source, "; ", describe_lack(map.extent, to_.ledger.retention)});
    }
    const Range freed = map.extent.freed;
    if (to_.keys.is_by_channel() && (freed.first | freed.end) % tile_tokens != 0) {
      fail({"cannot copy sequence ", source, " to by-channel keys; its window has freed tokens ",
            freed.first, " to ", freed.end - 1, ", and they must be whole tiles of ", tile_tokens});
    }
    return map;
  }

  static bool keeps_bits(const StoreView& to, const StoreView& from) {
    return to.format() == from.format() && to.geometry().dim == from.geometry().dim;
  }

  bool is_itself() const {
    return from_.keys.planes.codes == to_.keys.planes.codes && source_.id == target_;
  }

  Row decode(const StoreView& store, Index position, Index head, Index into = 0) const {
    const Row row = float_row(&rows_[into * store.geometry().dim]);
    read_row(store, source_, position, head, row);
    return row;
  }

  bool has_negative_scale(const StoreView& store, Index position, Index head) const {
    const Spot spot = source_.at(position);
    const std::byte* const scales = store.token_at(spot.slot, spot.token, head).scales;
    for (Index g = 0; traits(store.precision).offset && g < store.geometry().groups; ++g) {
      if (scales[g * store.geometry().scale_group_stride + 1] >= std::byte{0x80}) return true;
    }
    return false;
  }

  /// A cache holds only what `append` would take, whatever the source does.
  void check_values(const char* name, const StoreView& to, const StoreView& from,
                    Range tokens) const {
    const bool exact = keeps_bits(to, from);
    if (exact && from.guard == nullptr) return;
    const float limit = largest_value(exact ? Precision::f32 : to.precision);
    for (Index t = tokens.first; t < tokens.end; ++t) {
      for (Index head = 0; head < from.heads; ++head) {
        if (exact && has_negative_scale(from, t, head)) {
          fail({"cannot copy the ", name, " of token ", t, ", head ", head, "; a ",
                traits(to.precision).name, " scale must not be negative"});
        }
        if (kernels().is_within(decode(from, t, head), to.dim(), limit)) continue;
        fail({"cannot copy the ", name, " of token ", t, ", head ", head, "; ",
              traits(to.precision).name, " takes finite values of magnitude up to ",
              largest_value(to.precision)});
      }
    }
  }

  void copy(const StoreView& to, const SequenceMap& target, const StoreView& from,
            Range tokens) const {
    const bool exact = keeps_bits(to, from);
    for (Index t = tokens.first; t < tokens.end; t += exact ? block_tokens : 1) {
      const Spot a = target.at(t);
      const Spot b = source_.at(t);
      for (Index head = 0; head < from.heads; ++head) {
        if (exact) {
          copy_block({to, a.slot, a.token, head}, {from, b.slot, b.token, head}, tokens.end - t);
        } else {
          to.kernels->encode(to.geometry(), decode(from, t, head),
                             to.token_at(a.slot, a.token, head));
        }
      }
    }
  }

  void copy_channels(const SequenceMap& target) const {
    const ChannelKeys keys(to_.keys, target);
    const bool exact = keeps_bits(to_.keys, from_.keys);
    for (const Range held : target.extent.held()) {
      const Range tiles = held.within({0, finished_tokens(target.extent.length)});
      if (exact) {
        copy(to_.keys, target, from_.keys, tiles);
        continue;
      }
      for (Index head = 0; head < to_.keys.heads; ++head) {
        for (Index first = tiles.first; first < tiles.end; first += tile_tokens) {
          keys.finish_tile(first, head,
                           [&](Index t) { return decode(from_.keys, t, head, t - first); });
        }
      }
    }
    copy_tail(keys, in_tail(target.extent));
  }

  void copy_tail(const ChannelKeys& to, Range tokens) const {
    const ChannelKeys from(from_.keys, source_);
    for (Index t = tokens.first; t < tokens.end; ++t) {
      for (Index head = 0; head < to_.keys.heads; ++head) {
        to.keep(t, head,
                from_.keys.is_by_channel() ? from.tail_row(t, head) : decode(from_.keys, t, head));
      }
    }
  }

  CacheView from_;
  CacheView to_;
  SequenceMap source_;
  Index target_;
  Replacement replacement_;
  Buffer<float> rows_;
};

}  // namespace kvattn::detail::inline KVATTN_ABI

namespace kvattn::inline KVATTN_ABI {

/// Replaces the sequence `target` of `to` with the tokens of `source` in a cache or view of the
/// same shape. Keys, and values, keep their bits if the formats agree, and are otherwise stored
/// anew. Throws CapacityError or ArgumentError, having changed nothing.
template <detail::Viewable Cache>
void copy_sequence(const Cache& from, Index source, CacheRef to, Index target) {
  detail::SequenceCopy(from.view(), source, to, target).run();
}

/// Whether there is room for that.
template <detail::Viewable Cache>
bool can_copy_sequence(const Cache& from, Index source, CacheRef to, Index target) {
  return detail::SequenceCopy(from.view(), source, to, target).shortage().empty();
}

}  // namespace kvattn::inline KVATTN_ABI
