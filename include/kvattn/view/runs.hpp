// Each side of a sequence as a list of runs. This file alone lays them out.
//
// A run is a range of positions with a store and kernels of its own. Every format has a body, in
// the slots of its store. Its traits may also ask for an exact head and an exact tail, which are
// f16 and lie in memory that the sequence has to itself. With F the length rounded down to a tile:
//
//   position   0         head                         F - lag           length
//   read from  |  head   |            body            |      tail       |
//   head holds |---------|
//   body holds           |---------------------------------------|          whole units
//   tail holds                                 |------------------------|   from F + 64 - tail
//
// The tail is a ring. It holds more than is read from it, so that a short rollback loses nothing.
#pragma once

#include <kvattn/view/cache_view.hpp>
#include <kvattn/view/copy.hpp>

#include <optional>

namespace kvattn::detail::inline KVATTN_ABI {

/// A window frees tokens in multiples of this, and a page holds at least as many.
constexpr Index freeing_unit(const FormatInfo& keys, const FormatInfo& values) {
  return keys.exact.tail + values.exact.tail > 0 ? tile_tokens : block_tokens;
}

/// The first position that the tail holds, in a sequence of that length.
constexpr Index tail_start(const ExactTokens& exact, Index length) {
  return greater(exact.head, round_down(length, tile_tokens) + tile_tokens - exact.tail);
}

/// The most tokens, up to `wanted`, to which a sequence can be cut without any being rounded twice.
constexpr Index lossless_prefix(const FormatInfo& info, Index length, Index wanted) {
  const bool is_exact = wanted <= info.exact.head || wanted >= tail_start(info.exact, length);
  return is_exact ? wanted : greater(info.exact.head, round_down(wanted, info.unit()));
}

/// A side's exact tokens are [token][head][dim]: first the head, and then the tail's ring.
inline Index exact_store_bytes(const FormatInfo& info, Index heads, Index dim) {
  return checked_product(checked_product(heads, info.exact.size() * Index{sizeof(Half)}), dim);
}

/// The store that they make for a side whose body is `store`, in a sequence's `memory` or in none.
[[gnu::noinline]] inline StoreView exact_store(const StoreView& store, std::byte* memory) {
  const Index dim = store.geometry().dim;
  const Index row = dim * Index{sizeof(Half)};
  std::byte* const start = memory == nullptr ? nullptr : memory + store.exact_start;
  return {&info_of<F16Traits>,
          store.kernels->exact,
          {start, start, start},
          address_cells(head_geometry(F16Traits::packing, dim, dim),
                        {0, store.heads * row, row, sizeof(Half)}),
          1,
          store.info->exact.size(),
          store.heads};
}

struct Run {
  const StoreView* store;
  const SequenceMap* sequence;
  Range reads;     // the positions that `read` and attention take from it
  Range holds;     // those that are written to it
  Range ring;      // if it is exact, the tokens of its store that its positions go round
  Index unit = 1;  // as `FormatInfo::unit`

  bool is_exact() const { return !ring.empty(); }

  /// The positions whose blocks it needs, before and after those that a window freed.
  std::array<Range, 2> blocks_of(const Extent& extent) const {
    const Range all{round_down(holds.first, unit), holds.end};
    return {extent.held()[0].within(all), extent.held()[1].within(all)};
  }

  /// The block that has a position.
  KVATTN_INLINE BlockOf block(Index position, Index head) const {
    const Spot spot =
        is_exact() ? Spot{0, ring.first + position % ring.size()} : sequence->at(position);
    return {*store, store->block_at(spot.slot, static_cast<Index>(block_of(spot.token)), head)};
  }

  Planes token_at(Index position, Index head) const {
    const Planes start = block(position, head).planes;
    return token_in(store->geometry(), &start, within_block(position));
  }

  /// For an exact run: a token where it lies.
  Row row(Index position, Index head) const {
    return {token_at(position, head).codes, Precision::f16, sizeof(Half)};
  }

  /// Finds the blocks of some `tokens` within a tile, which start with a block and with a unit. The
  /// blocks after the last of them, or after their unit, repeat it.
  void locate(Range tokens, Index head, Planes* blocks) const {
    const Index count = ceil_div(greater(tokens.size(), unit), block_tokens);
    const bool is_scattered = !is_exact() && sequence->page_size % tile_tokens != 0;
    const Addressing& strides = store->addressing;
    Planes at = block(tokens.first, head).planes;
    unroll<tile_blocks>([&](int b) KVATTN_LAMBDA {
      if (b > 0 && b < count) {
        at = is_scattered ? block(tokens.first + b * block_tokens, head).planes
                          : moved(at, strides.codes.block, strides.scales.block);
      }
      blocks[b] = {at.codes, at.scales, at.offsets};
    });
  }

  void read(Index position, Index head, const Row& to) const {
    const Index first = round_down(position, greater(unit, block_tokens));
    Planes blocks[tile_blocks];
    locate({first, position + 1}, head, blocks);
    store->kernels->decode(store->geometry(), blocks, position - first, to);
  }

  /// If a unit ends with this position, encodes it from `row(p)` for each of its positions p. Those
  /// that belong to the head repeat the next one, and so stay out of the unit's range of values.
  template <class RowAt>
  void write(Index position, Index head, RowAt row_at) const {
    const Index start = position + 1 - unit;
    if (start != round_down(start, unit)) return;
    Row rows[tile_tokens];
    for (Index t = 0; t < unit; ++t) rows[t] = row_at(greater(start + t, holds.first));
    Planes blocks[tile_blocks];
    locate({round_down(start, block_tokens), position + 1}, head, blocks);
    store->kernels->encode(store->geometry(), rows, blocks, within_block(start));
  }
};

/// The runs of one side of a sequence, by position. Some may be empty. It refers to its arguments.
class Runs {
 public:
  Runs(const StoreView& store, const SequenceMap& sequence)
      : Runs(store, sequence, sequence.extent.length) {}

  /// As they would be at another `length`.
  Runs(const StoreView& store, const SequenceMap& sequence, Index length)
      : is_shared_(store.is_shared()) {
    const ExactTokens& exact = store.info->exact;
    const Index unit = store.info->unit();
    const Range head{0, lesser(exact.head, length)};
    const Range tail{
        exact.tail > 0 ? greater(head.end, round_down(length, tile_tokens) - exact.lag) : length,
        length};
    const StoreView* const f16 =
        exact.size() > 0 ? &exact_.emplace(exact_store(store, sequence.exact)) : nullptr;
    if (exact.head > 0) runs_[size_++] = {f16, &sequence, head, head, {0, exact.head}};
    runs_[size_++] = {
        &store, &sequence, {head.end, tail.first}, {exact.head, round_down(length, unit)},
        {},     unit};
    if (exact.tail > 0) {
      runs_[size_++] = {
          f16, &sequence, tail, {tail_start(exact, length), length}, {exact.head, exact.size()}};
    }
  }
  Runs(const Runs&) = delete;
  Runs& operator=(const Runs&) = delete;

  std::span<const Run> all() const { return {runs_, size_}; }
  /// Those with memory of their own, which values that lie within the keys have not.
  std::span<const Run> stored() const { return all().first(is_shared_ ? 0 : size_); }
  const Run& tail() const { return runs_[size_ - 1]; }
  Index dim() const { return runs_[0].store->geometry().dim; }

  /// The one that a position is read from.
  const Run& at(Index position) const {
    const Run* run = runs_;
    while (position >= run->reads.end && run != &tail()) ++run;
    return *run;
  }

  /// One head of a token that is held, with all of `dim()`.
  void read(Index position, Index head, const Row& to) const {
    at(position).read(position, head, to);
  }

 private:
  std::optional<StoreView> exact_;
  Run runs_[3];
  std::size_t size_ = 0;
  bool is_shared_;
};

/// For a fork: gives a sequence the exact tokens of another, which has that `length`.
inline void copy_exact_runs(const CacheView& view, std::byte* to, const std::byte* from,
                            Index length) {
  for (const StoreView* const store : {&view.keys, &view.values}) {
    const ExactTokens& exact = store->info->exact;
    const Index tokens = exact.head + lesser(length, exact.tail);
    const Index bytes = tokens * store->heads * store->dim() * Index{sizeof(Half)};
    if (bytes > 0) std::memcpy(to + store->exact_start, from + store->exact_start, to_size(bytes));
  }
}

/// The top level may stand for a little more than the largest half. This makes it that half.
inline void make_finite(const Row& halves, Index dim) {
  for (Index d = 0; d < dim; ++d) {
    std::uint16_t bits = 0;
    std::memcpy(&bits, halves.data + d * halves.stride, sizeof bits);
    if ((bits & F16Traits::not_finite) == F16Traits::not_finite) --bits;
    std::memcpy(halves.data + d * halves.stride, &bits, sizeof bits);
  }
}

/// For a sequence that was cut from a `longer` one. An exact run may now hold positions that it had
/// let go of; they are decoded from the body.
[[gnu::noinline]] inline void refill_exact_runs(const CacheView& view, Index id, Index longer) {
  const simd::DefaultFloatMode mode;
  const SequenceMap sequence = find_sequence(view, id);
  for (const StoreView* const store : {&view.keys, &view.values}) {
    const Runs before(*store, sequence, longer);
    const Runs now(*store, sequence);
    for (std::size_t i = 0; i < now.all().size(); ++i) {
      const Run& run = now.all()[i];
      for (const Range held : run.blocks_of(sequence.extent)) {
        const Range lost = held.within({0, run.is_exact() ? before.all()[i].holds.first : 0});
        for (Index pair = lost.first * store->heads; pair < lost.end * store->heads; ++pair) {
          const Row row = run.row(pair / store->heads, pair % store->heads);
          before.read(pair / store->heads, pair % store->heads, row);
          make_finite(row, now.dim());
        }
      }
    }
  }
}

}  // namespace kvattn::detail::inline KVATTN_ABI
