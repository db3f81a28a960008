// The memory of an owning cache, dense or paged: keys, then values, then any exact tokens.
#pragma once

#include <kvattn/cache/cache_memory.hpp>
#include <kvattn/cache/huge_pages.hpp>
#include <kvattn/cache/store.hpp>
#include <kvattn/view/shared_with_keys.hpp>
#include <kvattn/view/tails.hpp>
#include <kvattn/view/token_bytes.hpp>

namespace kvattn::detail::inline KVATTN_ABI {

/// The placement of a layer's two stores, with `slots` of `tokens` each. All size queries use it.
struct PlacedLayer {
  StoreSpec specs[2];  // by Side
  Shape shape;
  PlacedStore keys;
  PlacedStore values;
  bool shares_keys;
  Index exact_keys;    // bytes per sequence, for its exact keys
  Index exact_values;  // and for its exact values

  KVATTN_COLD PlacedLayer(const StoreSpec& key_spec, const StoreSpec& value_spec,
                          const Shape& given, Index slots, Index tokens)
      : specs{key_spec, value_spec},
        shape(resolved(given)),
        keys(key_spec, Side::keys, slots, tokens, shape.heads, shape.key_dim),
        values(value_spec, value_spec.is_absent ? Side::keys : Side::values, slots, tokens,
               shape.heads, value_spec.is_shared_with_keys ? shape.key_dim : shape.value_dim),
        shares_keys(value_spec.is_shared_with_keys),
        exact_keys(exact_store_bytes(keys.blank())),
        exact_values(exact_store_bytes(values.blank())) {
    if (value_spec.is_absent) {
      check_range("shape.heads, in a cache without values,", given.heads, 1, 1);
      check_range("shape.value_dim, in a cache without values,", given.value_dim, 0, 0);
      shape.value_dim = 0;
    } else if (shares_keys) {
      check_sharing(is_dim_innermost(key_spec.layout), shape.key_dim, shape.value_dim);
    }
  }

  Index value_bytes() const { return shares_keys ? 0 : values.bytes(); }
  Index bytes(Index sequences) const {
    return keys.bytes() + value_bytes() + checked_product(exact_keys + exact_values, sequences);
  }

  WritableStoreView values_at(std::byte* key_start, std::byte* value_start) const {
    if (!shares_keys) return values.view_at(value_start);
    return values_in(values.view_at(key_start));
  }

  /// For a layer that `shares_keys`.
  WritableStoreView values_in(const WritableStoreView& key_view) const {
    return shape.value_dim == 0 ? no_values(key_view) : shared_with_keys(key_view, shape.value_dim);
  }
};

class Storage {
 public:
  /// The cache's shape, with `value_dim` filled in. That is 0 if it has no values.
  const Shape& shape() const { return shape_; }

 protected:
  /// Reserves both stores, and room for the exact tokens of that many `sequences`. A paged cache
  /// passes 0, as it keeps its exact tokens elsewhere.
  Storage(const PlacedLayer& layer, Index sequences, bool huge_pages)
      : specs_{layer.specs[0], layer.specs[1]},
        wants_huge_pages_(huge_pages && os::has_huge_pages),
        shape_(layer.shape),
        memory_(layer.bytes(sequences), huge_pages ? Paging::mixed : Paging::small),
        exact_(memory_.data() + layer.bytes(0), to_size(memory_.bytes() - layer.bytes(0))),
        keys_(layer.keys.view_at(memory_.data())),
        values_(layer.values_at(memory_.data(), memory_.data() + layer.keys.bytes())),
        claimed_tokens_(sequences == 0 && !os::claims_on_touch ? keys_.tokens : block_tokens) {
    values_.exact_start = layer.exact_keys;
    if (wants_huge_pages_) huge_pages_ = {memory_, keys_.slots};
  }

  /// Lets the tokens be written, on a system that must be asked first. Throws CapacityError if it
  /// has no memory left, so call it before changing anything.
  void claim_memory(const UsedTokens& used) {
    if (os::claims_on_touch) return;
    for_memory(used,
               [&](const std::byte* first, Index bytes) { memory_.claim_once(first, bytes); });
  }

  /// Call it before writing `positions` of a sequence, so that their memory can move to huge pages.
  void expect_tokens(const CacheView& view, Index id, Range positions) {
    if (!huge_pages_.is_on() || positions.end < round_up(positions.first + 1, block_tokens)) return;
    const SequenceMap sequence = find_sequence(view, id);
    for (Index position = positions.first; position < positions.end;) {
      const Spot spot = sequence.at(position);
      const Index count = lesser(positions.end - position, keys_.tokens - spot.token);
      huge_pages_.count(memory_, keys_, values_, spot.slot, {spot.token, spot.token + count});
      position += count;
    }
  }

  /// Copies from a cache of the same stores and shape, to the same slots and tokens.
  KVATTN_COLD void copy_from(const Storage& other, std::span<const UsedTokens> used) {
    for (const auto& [slot, tokens] : used) {
      claim_memory({slot, tokens});
      if (huge_pages_.is_on()) huge_pages_.count(memory_, keys_, values_, slot, tokens);
      const Spot start{slot, tokens.first};
      const Index count = round_up(tokens.size(), block_tokens);
      move_tokens({keys_, start, other.keys_, start, count});
      move_tokens({values_, start, other.values_, start, count});
    }
  }

  /// Gives back every system page that has nothing of the `used` tokens, nor of the exact tokens of
  /// their sequences, if those lie here.
  KVATTN_COLD void discard_all_but(std::span<const UsedTokens> used) {
    HugePages recounted = wants_huge_pages_ ? HugePages(memory_, keys_.slots) : HugePages();
    PageBitmap kept = memory_.blank_bitmap();
    for (const UsedTokens& each : used) {
      for_memory(each, [&](const std::byte* first, Index bytes) { kept.mark(first, bytes); });
      recounted.take_as_counted(each.slot, each.tokens.end);
    }
    kept.for_ranges(/*marked=*/true, memory_.data(), memory_.bytes(),
                    [&](const std::byte* first, Index bytes) {
                      recounted.take_as_written(memory_, first, bytes);
                    });
    huge_pages_ = std::move(recounted);
    memory_.stop_making_huge();
    memory_.keep_only(std::move(kept));
  }

  /// A cache that was moved from has no stores.
  CacheView view_with(std::span<const Index> lengths, const OwnerState& owner) const {
    if (memory_.data() == nullptr) return {};
    return {keys_, values_, lengths, {}, owner};
  }

  const StoreSpec& key_spec() const { return specs_[0]; }
  const StoreSpec& value_spec() const { return specs_[1]; }
  bool wants_huge_pages() const { return wants_huge_pages_; }
  Index memory_bytes() const { return memory_.bytes(); }
  std::span<std::byte> exact_memory() const { return exact_; }
  const StoreView& keys() const { return keys_; }
  const StoreView& values() const { return values_; }
  Index freed_multiple() const { return freeing_multiple(*keys_.info, *values_.info); }

 private:
  /// Calls `visit(first, bytes)` for the memory of some tokens, and of their slot's exact tokens.
  template <class Visit>
  void for_memory(const UsedTokens& used, Visit visit) const {
    const Index exact_bytes = std::ssize(exact_) / keys_.slots;
    if (exact_bytes > 0) visit(exact_.data() + used.slot * exact_bytes, exact_bytes);
    if (used.tokens.empty()) return;
    const Spot start{used.slot, round_down(used.tokens.first, claimed_tokens_)};
    const Index count = round_up(used.tokens.end, claimed_tokens_) - start.token;
    for (const StoreView* const store : {&keys_, &values_}) {
      TokenBytes(*store, start, *store, start, count).for_byte_ranges([&](const ByteRange& each) {
        visit(each.to, each.bytes);
      });
    }
  }

  StoreSpec specs_[2];
  bool wants_huge_pages_;
  Shape shape_;
  CacheMemory memory_;
  std::span<std::byte> exact_;
  StoreView keys_;
  StoreView values_;
  /// How many tokens get and lose their memory together: a block, as kernels read whole ones. Where
  /// memory must be claimed, a paged cache takes whole pages, which can then change hands.
  Index claimed_tokens_;
  HugePages huge_pages_;
};

}  // namespace kvattn::detail::inline KVATTN_ABI
