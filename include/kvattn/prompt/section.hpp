// The body of a prompt file: its format, and the copies between it and a cache.
//
// A layer's keys, and then its values, are one or more *sections*. A section is a list of blocks,
// by position and then by head, and a block holds 16 tokens of one head. Freed tokens are left out,
// but a by-channel or compact store leaves out only the tiles that are wholly freed. A block is as
// `Tiled` has it, but unpadded, so the default layout saves and loads by plain copies.
//
// Below, D is the head size, G the group size, F the length rounded down to a multiple of 64, and
// `/` rounds down.
//
// A block has its elements first. In an integer format, f16 scales follow as [D / G][16]. In u8 and
// u4, f16 offsets of the same shape follow those. An element is one float or one byte of codes, and
// a token has C of them: D, or D / 2 with 4 bits. With 4 bits, element j of a group holds the
// group's dim j in its low bits, and dim j + G / 2 in its high bits. Element c of token t is at:
//
//            floats     integers
//   keys     16 c + t   64 (c / 4) + 4 t + c % 4, with C rounded up to a multiple of 4
//   values   C t + c    4 C (t / 4) + 4 c + t % 4
//
// A value is code x scale, plus the offset in u8 and u4. The codes of s8 and s4 are signed, and s4
// stores its code plus 8. Unused elements, scales and offsets are zero. Every float is finite, and
// no u8 or u4 scale is negative.
//
// Floats, and integers with groups, have one section. By-channel keys have these:
//
// 1. The codes of the first F tokens, laid out as for G = D. A tile's scales are spread over its
//    four blocks. Each block has an array [(D + 63) / 64][16], and the scale of dim d is at
//    [d / 64][d % 16] in block d / 16 % 4 of the tile. Offsets are stored in the same way.
// 2. The tail, as f16 keys, up to the length. It starts at token max(F - 64, 0) with 8 bits, and at
//    max(F - 128, 0) with 4. In versions 1 and 2 it starts at max(F - 64, 0) at either width.
// 3. Each pin, as f16 keys.
//
// A compact store has these:
//
// 1. The first 16 tokens, in f16.
// 2. The codes of the first F tokens. Those of tokens 0 to 15 are not read back.
// 3. The tail, in f16, from token max(F - 128, 16) up to the length.
// 4. For keys, each pin, in f16.
//
// Its f16 tokens are not rotated. Its codes are laid out as for u4: by channel for keys, and for
// values with G = 64, or G = D if 64 does not divide D. They stand for y = R S x / D, where x is a
// head, rounded to f16. Write D = m p, with m odd and p a power of two, and dim d as the pair
// (d / p, d % p).
//
// - S is diagonal. Its entry d is -1 if bit 31 of d * d * 2654435761 is set, and otherwise 1.
// - The entry of R at ((i, a), (j, b)) is Q[i][j] * (-1)^popcount(a & b). Q is 1 if m = 1, and
//   otherwise the identity with 2 / m subtracted from every entry.
// - So x = m S R y.
//
// compact3 has codes from 0 to 7, and stores three quarters of a block's elements. If a quarter has
// n elements, then bit 3 of byte k n + i is bit k of the low code of element 3 n + i. Bit 7 is the
// same bit of its high code.
#pragma once

#include <kvattn/format/flaws.hpp>
#include <kvattn/prompt/file.hpp>
#include <kvattn/prompt/records.hpp>

namespace kvattn::detail::inline KVATTN_ABI {

/// One run or pin of a store, as a file holds it. Its blocks pass through memory in small chunks.
class Section {
 public:
  /// `saved` is the sequence that the file holds, and `run` must be laid out for its length.
  Section(const Run& run, Side side, const Extent& saved)
      : run_(run),
        file_{.addressing = {tiled_geometry(run.store->geometry(), side)}},
        tokens_(run.blocks_of(saved)),
        code_bytes_(tiled_code_bytes(file_.geometry())),
        block_bytes_(code_bytes_ + block_scale_bytes(file_.geometry())) {}

  /// Its size in bytes, capped at `largest_size`. No file is that large.
  Index bytes() const {
    const Index blocks = ceil_div(tokens_[0].size() + tokens_[1].size(), block_tokens);
    const Index each = block_bytes_ * run_.store->heads;
    return blocks > largest_size / each ? largest_size : blocks * each;
  }

  /// Small enough to stay in the CPU's cache between the system call and the copy.
  Index chunk_bytes() const {
    return greater(1, lesser((Index{128} << 10) / block_bytes_, most_chunk_blocks)) * block_bytes_;
  }

  /// The ranges of its bytes that a sequence needs, which has taken its new extent.
  std::array<Range, 2> needed_bytes() const {
    const auto bytes_before = [&](Index position) {
      const Index count =
          tokens_[0].within({0, position}).size() + tokens_[1].within({0, position}).size();
      return ceil_div(count, block_tokens) * block_bytes_ * run_.store->heads;
    };
    const auto bytes_of = [&](Range tokens) {
      return tokens.empty() ? Range{} : Range{bytes_before(tokens.first), bytes_before(tokens.end)};
    };
    const auto [first, last] = run_.blocks_of(run_.sequence->extent);
    return {bytes_of(first), bytes_of(last)};
  }

  /// Calls `use(offset, chunk)` for each chunk of a `range` of its bytes, while that returns true.
  template <class Use>
  bool for_chunks(Range range, const Buffer<std::byte>& buffer, Use use) const {
    for (Index at = range.first; at < range.end; at += chunk_bytes()) {
      const Index size = lesser(chunk_bytes(), range.end - at);
      if (!use(at, std::span(buffer.data(), to_size(size)))) return false;
    }
    return true;
  }

  /// Fills a chunk that lies `offset` bytes into the section.
  void save(Index offset, std::span<std::byte> chunk) const {
    for_blocks(offset, chunk, [&](const BlockOf& file, const BlockOf& own, Index tokens) {
      // What lies past the length may be another sequence's, and stays out of the file.
      std::memset(file.planes.codes, 0, to_size(block_bytes_));
      copy_block(file, own, tokens);
    });
  }

  /// Reads the chunk that lies at `place` in the file. Blocks that need no rearranging go straight
  /// into the cache, and others through `chunk`.
  bool load(InputFile& input, Index place, Index offset, std::span<std::byte> chunk) const {
    if (scatter(input, place, offset, chunk)) return true;
    if (!input.read(place, chunk)) return false;
    for_blocks(offset, chunk, [](const BlockOf& file, const BlockOf& own, Index tokens) {
      copy_block(own, file, tokens);
    });
    return true;
  }

  /// Whether a chunk's numbers are all finite, with no invalid negative scale. Attention needs
  /// that.
  bool is_sound(std::span<std::byte> chunk) const {
    const Geometry& geometry = file_.geometry();
    const Index cell = geometry.packing.cell_bytes();
    for (Index at = 0; at < std::ssize(chunk); at += block_bytes_) {
      const Flaws flaws =
          find_flaws(*run_.store->info, planes_at(chunk.data() + at), {cell, code_bytes_ / cell},
                     {scale_bytes, geometry.scale_rows * block_tokens});
      if (flaws.not_finite || flaws.negative) return false;
    }
    return true;
  }

 private:
  static constexpr Index most_chunk_blocks = 512;  // within what one system call can scatter

  Planes planes_at(std::byte* block) const {
    Planes planes{block, block, block};
    std::byte* next = block + code_bytes_;
    for (const Plane plane : scale_planes(file_.geometry().packing)) {
      planes.*plane =
          std::exchange(next, next + file_.geometry().scale_rows * block_tokens * scale_bytes);
    }
    return planes;
  }

  /// Returns whether all of the chunk went straight into the cache.
  bool scatter(InputFile& input, Index place, Index offset, std::span<std::byte> chunk) const {
    if (run_.store->geometry().arrangement != Arrangement::tiled) return false;
    os::Target targets[most_chunk_blocks];
    std::size_t plain = 0;
    for_blocks(offset, chunk, [&](const BlockOf& file, const BlockOf& own, Index tokens) {
      if (is_plain_copy(own, file, tokens)) {
        targets[plain++] = {own.planes.codes, to_size(block_bytes_)};
      }
    });
    return plain * to_size(block_bytes_) == chunk.size() &&
           input.scatter(place, {targets, plain}) == std::ssize(chunk);
  }

  /// Calls `use(the file's block, the store's, tokens from its first to the run's end)`.
  template <class Use>
  void for_blocks(Index offset, std::span<std::byte> chunk, Use use) const {
    const Index heads = run_.store->heads;
    for (Index at = 0; at < std::ssize(chunk); at += block_bytes_) {
      const Index block = (offset + at) / block_bytes_;
      const Index token = block / heads * block_tokens;
      const Index later = token - tokens_[0].size();
      const Index position = later < 0 ? tokens_[0].first + token : tokens_[1].first + later;
      use(BlockOf{file_, planes_at(chunk.data() + at)}, run_.block(position, block % heads),
          lesser(run_.sequence->extent.length, run_.holds.end) - position);
    }
  }

  const Run& run_;
  StoreView file_;               // only its geometry is set
  std::array<Range, 2> tokens_;  // before and after those that a window freed
  Index code_bytes_;
  Index block_bytes_;
};

/// A layer's sequence as a file holds it.
struct SavedSequence {
  Extent extent;
  History history;
  Index version = prompt_version;

  /// Where the file's tail of a store starts, if that is later than a cache's does.
  Index first_in_tail(const StoreView& store) const {
    return version < 3 && store.info->by_channel() ? first_in_old_tail(extent.length) : 0;
  }
};

/// Calls `use(section)` for each section of a layer, in file order: the runs and the pins of its
/// keys, then the runs of its values. `id` is the sequence to save or load.
template <class Use>
void for_sections(const CacheView& view, Index id, SavedSequence saved, Use use) {
  SequenceMap sequence = find_sequence(view, id);
  sequence.history = &saved.history;
  for (const Side side : {Side::keys, Side::values}) {
    const StoreView& store = side == Side::keys ? view.keys : view.values;
    const Runs runs(store, sequence, saved.extent.length);
    for (Run run : runs.stored()) {
      if (run.is_exact()) run.holds.first = greater(run.holds.first, saved.first_in_tail(store));
      use(Section(run, side, saved.extent));
    }
    for (Index i = 0; i < runs.pins(); ++i) use(Section(runs.pin(i), side, saved.extent));
  }
}

}  // namespace kvattn::detail::inline KVATTN_ABI
