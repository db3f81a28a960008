// Copies a sequence from any cache or view into any cache.
#pragma once

#include <kvattn/cache/cache_ref.hpp>
#include <kvattn/view/token_copy.hpp>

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
      // The view may give it another length.
      if (!to_.owner.paged) replacement_.apply(History(*source_.history));
      return;
    }
    if (const std::string cause = shortage(); !cause.empty()) {
      fail<CapacityError>({"cannot copy sequence ", source_.id, "; ", cause});
    }
    const TokenCopy tokens(from_, source_, to_, replacement_.extent());
    replacement_.prepare();
    replacement_.apply({});
    tokens.write(target_);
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

  bool is_one_cache() const { return from_.keys.planes.codes == to_.keys.planes.codes; }
  bool is_itself() const { return is_one_cache() && source_.id == target_; }

  CacheView from_;
  CacheView to_;
  SequenceMap source_;
  Index target_;
  Replacement replacement_;
};

}  // namespace kvattn::detail::inline KVATTN_ABI

namespace kvattn::inline KVATTN_ABI {

/// Replaces the sequence `target` of `to` with the tokens of `source` in a cache or view of the
/// same shape. Keys and values are each copied bit for bit if the formats agree, and are otherwise
/// decoded and re-encoded. Throws CapacityError or ArgumentError, having changed nothing. A value
/// that the target's format cannot hold is an ArgumentError: a U8 value within one quantization
/// step of 65,504 may overflow F16.
///
/// A target with a window takes only the tokens that its `keep_first`, `window` and `slack` cover,
/// in whole blocks of 16, or in tiles of 64 if its format has a tail. A source that is a view must
/// still hold those, though not the default slack's. Tokens that the source had freed are freed in
/// the copy too. A target without a window accepts that; pass `window` and `keep_first` to attend.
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
