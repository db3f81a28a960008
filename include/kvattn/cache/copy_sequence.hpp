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
    row_.zero(greater(from_.keys.geometry().dim, from_.values.geometry().dim));
    for (const Range tokens : replacement_.extent().held()) {
      check_values("keys", to_.keys, from_.keys, tokens);
      if (!to_.values.is_shared()) check_values("values", to_.values, from_.values, tokens);
    }
    replacement_.prepare();
    replacement_.commit();
    const SequenceMap target = find_sequence(to_, target_);
    for (const Range tokens : replacement_.extent().held()) {
      copy(to_.keys, target, from_.keys, tokens);
      if (!to_.values.is_shared()) copy(to_.values, target, from_.values, tokens);
    }
  }

 private:
  SequenceMap checked_source(Index source) const {
    check_view(from_);
    const auto shape = [](const CacheView& view) {
      return describe_shape(view.keys.heads, view.keys.geometry().dim, view.values.dim());
    };
    if (shape(from_) != shape(to_)) {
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
    return map;
  }

  static bool keeps_bits(const StoreView& to, const StoreView& from) {
    return to.format() == from.format() && to.geometry().dim == from.geometry().dim;
  }

  bool is_itself() const {
    return from_.keys.planes.codes == to_.keys.planes.codes && source_.id == target_;
  }

  Row decode(const StoreView& store, Index position, Index head) const {
    const Spot spot = source_.at(position);
    const Row row = float_row(&row_[0]);
    store.kernels->decode(store.geometry(), store.token_at(spot.slot, spot.token, head), row);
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
        if (is_within(decode(from, t, head), to.dim(), limit)) continue;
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

  CacheView from_;
  CacheView to_;
  SequenceMap source_;
  Index target_;
  Replacement replacement_;
  Buffer<float> row_;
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
