// The bytes that a range of tokens takes up in a store, and how they move to another range.
//
// Both ranges lie in stores of one format and layout, which may differ in their extents. If the
// format encodes tokens in stripes, they must be whole blocks. copy.hpp copies between layouts.
#pragma once

#include <kvattn/simd/prefetch.hpp>
#include <kvattn/view/cache_view.hpp>

#include <algorithm>
#include <cstring>

namespace kvattn::detail::inline KVATTN_ABI {

/// Some `bytes` in two places. Only the first `width` of each `period` bytes belong to the tokens;
/// if that is not all of them, the period divides a cache line.
struct ByteRange {
  std::byte* to;
  const std::byte* from;
  Index bytes;
  Index period = 1;
  Index width = 1;
};

/// `count` tokens of every head, in two places. Each lies within one slot.
class TokenBytes {
 public:
  TokenBytes(const StoreView& to, Spot target, const StoreView& from, Spot source, Index count)
      : to_(to), from_(from), target_(target), source_(source), count_(count) {
    KVATTN_ASSERT(target.token + count <= round_up(to.tokens, block_tokens));
    KVATTN_ASSERT(source.token + count <= round_up(from.tokens, block_tokens));
  }

  /// Calls `visit(range)` for all of their codes and scales, earlier tokens first.
  template <class Visit>
  void for_byte_ranges(Visit visit) const {
    if (to_.is_shared_with_keys()) return;
    const Geometry& geometry = to_.geometry();
    const bool is_tiled = geometry.arrangement == Arrangement::tiled;
    if (!is_tiled) for_plain_codes(visit);
    if (!is_tiled && geometry.packing.scale_planes == 0) return;
    for (Index head = 0; head < to_.heads; ++head) {
      for (Index done = 0, count = 0; done < count_; done += count) {
        const Index a = target_.token + done;
        const Index b = source_.token + done;
        count = lesser(count_ - done, block_tokens - greater(within_block(a), within_block(b)));
        const Planes to = to_.block_at(target_.slot, a / block_tokens, head);
        const Planes from = from_.block_at(source_.slot, b / block_tokens, head);
        const WithinBlock part{within_block(a), within_block(b), count};
        if (is_tiled) for_tiled_codes(to.codes, from.codes, part, visit);
        // A block's offsets follow its scales.
        const Index bytes = geometry.packing.scale_planes * geometry.scale_rows * scale_row_bytes;
        if (bytes > 0) visit(narrowed({to.scales, from.scales, bytes, scale_row_bytes}, part));
      }
    }
  }

 private:
  static constexpr Index scale_row_bytes = block_tokens * scale_bytes;

  /// Tokens that lie within one block in both places.
  struct WithinBlock {
    Index to;
    Index from;
    Index count;
  };

  /// Narrows an array, each `period` of which holds so many `tokens`, to some of those.
  static ByteRange narrowed(const ByteRange& all, WithinBlock part, Index tokens = block_tokens) {
    if (part.count == tokens) return {all.to, all.from, all.bytes};
    const Index each = all.period / tokens;
    return {all.to + part.to * each, all.from + part.from * each,
            all.bytes - all.period + part.count * each, all.period, part.count * each};
  }

  /// geometry.hpp draws these three cases.
  template <class Visit>
  void for_tiled_codes(std::byte* to, const std::byte* from, WithinBlock part, Visit& visit) const {
    const Geometry& geometry = to_.geometry();
    const Index stride = geometry.token_stride;
    if (part.count == block_tokens || geometry.column_stride > greater(4, stride)) {
      return visit(narrowed({to, from, tiled_code_bytes(geometry), block_tokens * stride}, part));
    }
    if (geometry.quads == Quads::none || (part.to | part.from | part.count) % 4 == 0) {
      return visit(
          ByteRange{to + part.to * stride, from + part.from * stride, part.count * stride});
    }
    for (Index done = 0, count = 0; done < part.count; done += count) {
      const Index a = part.to + done;
      const Index b = part.from + done;
      count = lesser(part.count - done, 4 - greater(a % 4, b % 4));
      const ByteRange quads{to + round_down(a, 4) * stride, from + round_down(b, 4) * stride,
                            4 * stride, 4};
      visit(narrowed(quads, {a % 4, b % 4, count}, 4));
    }
  }

  /// An order's codes are a plain array. Its inner axes make one range, as far as they are
  /// packed.
  template <class Visit>
  void for_plain_codes(Visit& visit) const {
    struct Axis {
      Index length;
      Index to;
      Index from;
    };
    const Geometry& a = to_.geometry();
    const Geometry& b = from_.geometry();
    Axis axes[] = {{count_, a.token_stride, b.token_stride},
                   {to_.heads, to_.addressing.codes.head, from_.addressing.codes.head},
                   {a.head_columns(), a.column_stride, b.column_stride}};
    std::sort(axes, axes + 3, [](const Axis& x, const Axis& y) { return x.to < y.to; });
    Index bytes = a.packing.cell_bytes();
    for (Axis& axis : axes) {
      if (axis.to == bytes && axis.from == bytes) bytes *= std::exchange(axis.length, 1);
    }
    std::byte* const to = to_.block_at(target_.slot, 0, 0).codes + target_.token * a.token_stride;
    const std::byte* const from =
        from_.block_at(source_.slot, 0, 0).codes + source_.token * b.token_stride;
    const auto [inner, middle, outer] = axes;
    for (Index i = 0; i < outer.length; ++i) {
      for (Index j = 0; j < middle.length; ++j) {
        for (Index k = 0; k < inner.length; ++k) {
          visit(ByteRange{to + i * outer.to + j * middle.to + k * inner.to,
                          from + i * outer.from + j * middle.from + k * inner.from, bytes});
        }
      }
    }
  }

  const StoreView& to_;
  const StoreView& from_;
  Spot target_;
  Spot source_;
  Index count_;
};

/// Copies a range that has gaps, by whole words, in a loop that compilers vectorize.
KVATTN_KERNEL KVATTN_NOINLINE inline void copy_with_gaps(const ByteRange& given) {
  KVATTN_ASSERT(cache_line % given.period == 0);
  using Line = std::array<std::uint64_t, cache_line / 8>;
  const ByteRange range = given;  // a copy, which the stores below cannot alias
  std::array<std::uint8_t, cache_line> taken;
  const auto last = static_cast<std::uint8_t>(range.period - 1);
  const auto width = static_cast<std::uint8_t>(range.width);
  for (std::uint8_t i = 0; i < cache_line; ++i) taken[i] = std::uint8_t(i & last) < width ? 255 : 0;
  const auto mask = bits_as<Line>(taken);
  const auto blend = [&]<class Word, std::size_t N>(Index at, std::array<Word, N> bits) {
    std::array<Word, N> kept;
    std::array<Word, N> moved;
    std::memcpy(&kept, range.to + at, sizeof kept);
    std::memcpy(&moved, range.from + at, sizeof moved);
    unroll<N>([&](int word) {
      const std::size_t i = to_size(word);
      kept[i] ^= (kept[i] ^ moved[i]) & bits[i];
    });
    std::memcpy(range.to + at, &kept, sizeof kept);
  };
  Index at = 0;
  for (; at + cache_line <= range.bytes; at += cache_line) {
    // A range is short, and the blocks that move next lie just after it.
    simd::prefetch(address_of(range.from + at) + 4096);
    blend(at, mask);
  }
  for (; at + 8 <= range.bytes; at += 8) {
    blend(at, std::array{mask[to_size(at % cache_line / 8)]});
  }
  for (; at < range.bytes; ++at) {
    if (taken[to_size(at % cache_line)] != 0) range.to[at] = range.from[at];
  }
}

/// Copies the tokens bit for bit. The two places may overlap, if the tokens move to the front.
KVATTN_NOINLINE inline void move_tokens(const TokenBytes& tokens) {
  tokens.for_byte_ranges([](const ByteRange& range) {
    if (range.width < range.period) return copy_with_gaps(range);
    std::memmove(range.to, range.from, to_size(range.bytes));
  });
}

/// Copies the first `tokens` of a page to another of the same view.
inline void copy_page(const CacheView& view, Index to, Index from, Index tokens) {
  // Whole blocks are the quicker copy, and what lies past the length does no harm.
  const Index count = round_up(tokens, block_tokens);
  for (const StoreView* const store : {&view.keys, &view.values}) {
    move_tokens({*store, {to, 0}, *store, {from, 0}, count});
  }
}

}  // namespace kvattn::detail::inline KVATTN_ABI
