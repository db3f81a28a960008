// Each side of a sequence as a list of runs. This file alone lays them out.
//
// A run is a range of positions with a store and kernels of its own. Every format has a body, in
// the slots of its store. Its traits may also ask for an exact head and an exact tail, which are
// f16 and lie in memory that the sequence has to itself. (*Exact* means only that: kept in f16, and
// not as codes. This *head* is the sequence's first tokens.) A *stripe* is the tokens that are
// encoded together: one, or a tile if they share scales. With F the length rounded down to a tile:
//
//   position   0         head                         F - lag           length
//   read from  |  head   |            body            |      tail       |
//   head holds |---------|
//   body holds           |---------------------------------------|          whole stripes
//   tail holds                                 |------------------------|   from F + 64 - tail
//
// The tail is a ring. It holds more than is read from it, so that a short rollback loses nothing.
// Keys may also have pins, which attention never reads; history.hpp says what they are for.
#pragma once

#include <kvattn/view/cache_view.hpp>
#include <kvattn/view/copy.hpp>

#include <new>
#include <optional>

namespace kvattn::detail::inline KVATTN_ABI {

/// A cache frees tokens in multiples of this, and a page holds at least as many.
constexpr Index freeing_multiple(const FormatInfo& keys, const FormatInfo& values) {
  return keys.exact.tail + values.exact.tail > 0 ? tile_tokens : block_tokens;
}

/// The first position that the tail holds, in a sequence of that length.
constexpr Index tail_start(const ExactTokens& exact, Index length) {
  if (exact.tail == 0) return greater(exact.head, length);
  return greater(exact.head, round_down(length, tile_tokens) + tile_tokens - exact.tail);
}

/// A side's exact tokens are [token][head][dim]: the head, the tail's ring, and a tile for each
/// pin.
inline Index exact_store_bytes(const StoreView& store) {
  const Index tokens = store.info->exact.size() + (store.has_pins ? most_pins * tile_tokens : 0);
  return checked_product(checked_product(store.heads, tokens * Index{sizeof(Half)}), store.dim());
}

/// The bytes of one sequence's exact tokens, on both sides.
inline Index exact_bytes(const CacheView& view) {
  return view.values.exact_start + exact_store_bytes(view.values);
}

/// The f16 store of the exact tokens of a side whose body is `store`. `memory` is the sequence's
/// memory for exact tokens, or null if only the geometry and the kernels are needed.
KVATTN_NOINLINE inline StoreView exact_store(const StoreView& store, std::byte* memory) {
  const Index dim = store.geometry().dim;
  const Index head_bytes = dim * Index{sizeof(Half)};
  std::byte* const start = memory == nullptr ? nullptr : memory + store.exact_start;
  const Axes strides = {0, store.heads * head_bytes, head_bytes, sizeof(Half)};
  const Addressing cells = address_cells({F16Traits::packing, dim, dim, 1, dim}, strides);
  return {.info = &info_of<F16Traits>,
          .kernels = store.kernels->exact,
          .planes = {start, start, start},
          .addressing = cells,
          .slots = 1,
          .heads = store.heads};
}

struct Run {
  const StoreView* store;
  const SequenceMap* sequence;
  Range reads;       // the positions that `read` and attention take from it
  Range holds;       // those that are written to it
  Range ring;        // if it is exact: position p is token ring.first + p % ring.size()
  Index whole = 1;   // the stripe of its side's body
  Index stripe = 1;  // as `FormatInfo::stripe`
  Range again = {};  // a stripe with one of these is encoded as `Kernels::encode_tile` says

  bool is_exact() const { return !ring.empty(); }

  /// The positions whose blocks it needs, before and after those that a window freed.
  std::array<Range, 2> blocks_of(const Extent& extent) const {
    const Range all{round_down(holds.first, stripe), holds.end};
    const auto [first, last] = extent.stored(whole).held();
    return {first.within(all), last.within(all)};
  }

  /// The block that has a position.
  BlockOf block(Index position, Index head) const {
    const Spot spot =
        is_exact() ? Spot{0, ring.first + position % ring.size()} : sequence->at(position);
    return {*store, store->block_at(spot.slot, static_cast<Index>(block_of(spot.token)), head)};
  }

  KVATTN_NOINLINE Planes token_at(Index position, Index head) const {
    const Planes start = block(position, head).planes;
    return token_in(store->geometry(), &start, within_block(position));
  }

  /// For an exact run: a token where it lies.
  Row row(Index position, Index head) const {
    KVATTN_ASSERT(is_exact());
    return {token_at(position, head).codes, Precision::f16, sizeof(Half)};
  }

  /// Asks for a token's cache lines all at once, which its loads or stores would wait for in turn.
  KVATTN_KERNEL KVATTN_NOINLINE void prefetch(Index position, Range heads) const {
    const Geometry& geometry = store->geometry();
    const Planes token = token_at(position, heads.first);
    const auto ask = [&](const std::byte* first, Index head_stride, Index count,
                         Index stride) KVATTN_LAMBDA {
      const Index lines = stride < cache_line ? ceil_div(count * stride, cache_line) : count;
      const Index step = greater(stride, cache_line);
      for (Index head = 0; head < heads.size(); ++head) {
        Index at = address_of(first) + head * head_stride;
        Index left = lines;
        for (; left >= 4; left -= 4, at += 4 * step) {
          unroll<4>([&](int i) KVATTN_LAMBDA { simd::prefetch(at + i * step); });
        }
        for (; left > 0; --left, at += step) simd::prefetch(at);
      }
    };
    ask(token.codes, store->addressing.codes.head, geometry.head_columns(), geometry.column_stride);
    for (const Plane plane : scale_planes(geometry.packing)) {
      ask(token.*plane, store->addressing.scales.head, geometry.groups,
          geometry.scale_group_stride);
    }
  }

  /// Finds the blocks of some `tokens` within a tile, which start with a block and with a stripe.
  /// The blocks after the last of them, or after their stripe, repeat it. Returns whether there are
  /// four, which follow one another in the store.
  bool locate(Range tokens, Index head, Planes* blocks) const {
    KVATTN_ASSERT(within_block(tokens.first) == 0 && tokens.size() <= tile_tokens);
    const Index count = ceil_div(greater(tokens.size(), stripe), block_tokens);
    const bool is_scattered = !is_exact() && sequence->page_size % tile_tokens != 0;
    const Addressing& strides = store->addressing;
    Planes at = block(tokens.first, head).planes;
    if (count == tile_blocks && !is_scattered) [[likely]] {
      const Index codes = strides.codes.block;  // copies, which the stores below cannot alias
      const Index scales = strides.scales.block;
      unroll<tile_blocks>([&](int b)
                              KVATTN_LAMBDA { blocks[b] = moved(at, b * codes, b * scales); });
      return true;
    }
    unroll<tile_blocks>([&](int b) KVATTN_LAMBDA {
      if (b > 0 && b < count) {
        at = is_scattered ? token_at(tokens.first + b * block_tokens, head)
                          : moved(at, strides.codes.block, strides.scales.block);
      }
      blocks[b] = {at.codes, at.scales, at.offsets};
    });
    return false;
  }

  /// If its stripe is one token, encodes that in some `heads`. The first of them is `from`, and
  /// each other one `stride` bytes further.
  KVATTN_INLINE void write_token(Index position, Range heads, const Row& from, Index stride) const {
    KVATTN_ASSERT(stripe == 1 && heads.end <= store->heads);
    const Addressing& to = store->addressing;
    store->kernels->encode(to.geometry, {from, token_at(position, heads.first), heads.size(),
                                         stride, to.codes.head, to.scales.head});
  }

  /// If a stripe ends with this position, encodes it in some `heads`, from `row_at(p, head)` for
  /// each of its positions p. Positions of the exact head repeat the first one after it, and so
  /// stay out of the stripe's range of values.
  template <class RowAt>
  KVATTN_INLINE void write(Index position, Range heads, RowAt row_at) const {
    const Index start = position + 1 - stripe;
    if (start != round_down(start, stripe)) return;
    if (stripe == 1) {
      for (Index head = heads.first; head < heads.end; ++head) {
        write_token(position, {head, head + 1}, row_at(position, head), 0);
      }
      return;
    }
    Planes blocks[tile_blocks];
    locate({start, position + 1}, heads.first, blocks);
    for (Index head = heads.first; head < heads.end; ++head) {
      for (Index t = 0; head > heads.first && t < stripe; t += block_tokens) {
        blocks[block_of(t)] = store->next_head(blocks[block_of(t)]);
      }
      Row rows[tile_tokens];
      for (Index t = 0; t < stripe; ++t) rows[t] = row_at(greater(start + t, holds.first), head);
      const bool is_again = !again.within({start, position + 1}).empty();
      store->kernels->encode_tile(store->geometry(), rows, blocks, is_again);
    }
  }

  /// Decodes all dims of one head of a token.
  void read(Index position, Index head, const Row& to) const {
    const Index first = round_down(position, greater(stripe, block_tokens));
    Planes blocks[tile_blocks];
    locate({first, position + 1}, head, blocks);
    store->kernels->decode(store->geometry(), blocks, position - first, to);
  }
};

/// The body of a side that has no exact tokens, and so no other run. It is quicker to make than
/// `Runs`.
inline Run only_run(const StoreView& store, const SequenceMap& sequence) {
  KVATTN_ASSERT(!store.has_exact_tokens());
  const Range all{0, sequence.extent.length};
  return {&store, &sequence, all, all, {}};
}

/// The runs of one side of a sequence: its head, its body and its tail, of which any may be empty.
/// It refers to its arguments.
class Runs {
 public:
  /// With a `length`, they are laid out as if the sequence had that. With `seen`, they are read as
  /// they were at that lesser length, as far as the tail still holds its tokens.
  KVATTN_NOINLINE Runs(const StoreView& store, const SequenceMap& sequence,
                       std::optional<Index> length = {}, Index seen = largest_size) {
    const ExactTokens& exact = store.info->exact;
    const Index end = length.value_or(sequence.extent.length);
    const Index head = lesser(exact.head, end);
    const Index lagging = round_down(lesser(seen, end), tile_tokens) - exact.lag;
    const Index tail = lesser(end, greater(lagging, tail_start(exact, end)));
    const Index stripe = store.info->stripe();
    if (exact.size() > 0) new (&exact_) StoreView(exact_store(store, sequence.exact));
    const StoreView* const f16 = exact.size() > 0 ? &exact_ : &store;
    runs_[0] = {f16, &sequence, {0, head}, {0, head}, {0, exact.head}, stripe};
    runs_[1] = {&store, &sequence, {head, tail}, {exact.head, round_down(end, stripe)},
                {},     stripe,    stripe};
    runs_[2] = {
        f16,   &sequence, {tail, end}, {tail_start(exact, end), end}, {exact.head, exact.size()},
        stripe};
    if (stripe == 1) return;
    const Range decoded{exact.head, sequence.history->decoded_end};
    runs_[1].again = store.has_pins ? decoded.within(sequence.history->worn) : decoded;
  }
  Runs(const Runs&) = delete;
  Runs& operator=(const Runs&) = delete;

  std::span<const Run> all() const { return runs_; }
  /// The runs that have memory of their own: none, for values that are shared with the keys.
  std::span<const Run> stored() const {
    return all().first(runs_[1].store->is_shared_with_keys() ? 0 : 3);
  }
  const Run& body() const { return runs_[1]; }
  const Run& tail() const { return runs_[2]; }
  Index dim() const { return runs_[1].store->geometry().dim; }

  Index pins() const { return runs_[1].store->has_pins ? most_pins : 0; }
  Run pin(Index number) const {
    const Index first = tail().ring.end + number * tile_tokens;
    const SequenceMap* const sequence = tail().sequence;
    return {
        tail().store, sequence, {}, sequence->history->pins[number], {first, first + tile_tokens},
        tile_tokens};
  }

  /// The run that a position is read from.
  const Run& at(Index position) const {
    return runs_[(position < runs_[0].reads.end ? 0 : 1) + (position < runs_[1].reads.end ? 0 : 1)];
  }

  /// Decodes all `dim()` dims of one head of a token, which must be held.
  void read(Index position, Index head, const Row& to) const {
    at(position).read(position, head, to);
  }

  /// Whether an exact run holds a position, though it may be read from the body.
  bool has_exact(Index position) const {
    return runs_[0].holds.contains(position) || runs_[2].holds.contains(position);
  }

  /// As `read`, to a packed row of halves, and from an exact run if any holds the token.
  KVATTN_NOINLINE void read_halves(Index position, Index head, const Row& to) const {
    if (!has_exact(position)) return recall(position, head, to);
    copy_halves(runs_[position < runs_[0].holds.end ? 0 : 2], position, head, to);
  }

  /// The same for a token that has left the tail: from its pin if it has one, or from its codes.
  KVATTN_NOINLINE void recall(Index position, Index head, const Row& to) const {
    for (Index i = 0; i < pins(); ++i) {
      if (pin(i).holds.contains(position)) return copy_halves(pin(i), position, head, to);
    }
    body().read(position, head, to);
    // The top level may be a little over the largest half, and so round to infinity.
    for (Half& x : std::span(reinterpret_cast<Half*>(to.data), to_size(dim()))) {
      if ((x.bits & F16Traits::not_finite) == F16Traits::not_finite) --x.bits;
    }
  }

 private:
  void copy_halves(const Run& run, Index position, Index head, const Row& to) const {
    std::memcpy(to.data, run.row(position, head).data, to_size(dim()) * sizeof(Half));
  }

  // Constructed only if there are exact tokens: filling it in would slow every append.
  union {
    StoreView exact_;
  };
  Run runs_[3];
};

}  // namespace kvattn::detail::inline KVATTN_ABI
