// The keys, the values or the tail of one layer as a prompt file holds them.
//
// They are a list of blocks, by position and then by head, each as `Tiled` has it but unpadded. So
// the default layout saves and loads by plain copies. They pass through memory in small chunks.
#pragma once

#include <kvattn/prompt/file.hpp>
#include <kvattn/view/channels.hpp>
#include <kvattn/view/copy.hpp>

namespace kvattn::detail::inline KVATTN_ABI {

class Section {
 public:
  /// `saved` is what the file holds: positions from `start` on, which it counts from 0.
  Section(const StoreView& store, Side side, const Extent& saved, Index start = 0)
      : store_(store), saved_(saved), start_(start) {
    const Geometry& geometry = store.geometry();
    file_.precision = store.precision;
    file_.addressing.geometry = tiled_geometry(store.precision, side, geometry.dim, geometry.group);
    file_.addressing.geometry.scale_rows = geometry.scale_rows;
    code_bytes_ = tiled_code_bytes(store.precision, file_.geometry());
    block_bytes_ = code_bytes_ + block_scale_bytes(store.precision, geometry.scale_rows);
  }

  /// That of by-channel `keys`, and for others an empty one.
  static Section of_tail(const StoreView& keys, std::byte* tail, const Extent& saved) {
    if (!keys.is_by_channel()) return {keys, Side::keys, {}};
    const Range tokens = in_tail(saved);
    Section section(tail_store(keys, tail), Side::keys, {tokens.size()}, tokens.first);
    section.is_tail_ = true;
    return section;
  }

  /// Or more than any file has.
  Index bytes() const {
    if (store_.is_shared()) return 0;
    const Index blocks = saved_.held_pages(block_tokens);
    const Index each = block_bytes_ * store_.heads;
    return blocks > largest_size / each ? largest_size : blocks * each;
  }

  /// Small enough to stay in the CPU's cache between the system call and the copy.
  Index chunk_bytes() const {
    return greater(1, lesser((Index{128} << 10) / block_bytes_, most_chunk_blocks)) * block_bytes_;
  }

  /// The bytes that hold what it has of some tokens. Those start at a block, and include no freed
  /// one.
  Range bytes_of(Range tokens) const {
    tokens = Range{tokens.first - start_, tokens.end - start_}.within({0, saved_.length});
    if (tokens.empty() || store_.is_shared()) return {};
    const Index skipped = tokens.first < saved_.freed.first ? 0 : saved_.freed.size();
    const Index each = block_bytes_ * store_.heads;
    return {(tokens.first - skipped) / block_tokens * each,
            ceil_div(tokens.end - skipped, block_tokens) * each};
  }

  /// Fills a chunk that lies `offset` bytes into the section.
  void save(const SequenceMap& sequence, Index offset, std::span<std::byte> chunk) const {
    for_blocks(sequence, offset, chunk, [&](const BlockOf& file, const BlockOf& own, Index tokens) {
      // What lies past the length may be another sequence's, and stays out of the file.
      std::memset(file.planes.codes, 0, to_size(block_bytes_));
      copy_block(file, own, tokens);
    });
  }

  /// Reads the chunk that lies at `place` in the file. Blocks that need no rearranging go straight
  /// into the cache, and others through `chunk`.
  bool load(InputFile& input, Index place, const SequenceMap& sequence, Index offset,
            std::span<std::byte> chunk) const {
    if (store_.geometry().arrangement == Arrangement::tiled &&
        scatter(input, place, sequence, offset, chunk)) {
      return true;
    }
    if (!input.read(place, chunk)) return false;
    for_blocks(sequence, offset, chunk, [](const BlockOf& file, const BlockOf& own, Index tokens) {
      copy_block(own, file, tokens);
    });
    return true;
  }

  /// Whether a chunk holds only what a cache can: finite numbers, and with an offset no negative
  /// scale. Attention relies on that.
  bool is_sound(std::span<std::byte> chunk) const {
    const PrecisionTraits format = traits(store_.precision);
    constexpr std::uint32_t halves = 0x7c007c00;
    if (!format.scaled) {
      constexpr std::uint32_t exponents[] = {0x7f800000, halves, 0x7f807f80};  // by precision
      return are_sound(chunk, exponents[static_cast<int>(store_.precision)], false);
    }
    const std::size_t plane = to_size(file_.geometry().scale_rows * block_tokens * scale_bytes);
    for (std::size_t at = to_size(code_bytes_); at < chunk.size(); at += to_size(block_bytes_)) {
      if (!are_sound(chunk.subspan(at, plane), halves, format.offset)) return false;
      if (format.offset && !are_sound(chunk.subspan(at + plane, plane), halves, false)) {
        return false;
      }
    }
    return true;
  }

 private:
  static constexpr Index most_chunk_blocks = 512;  // within what one system call can scatter

  /// For a multiple of 32 bytes of floats, which have the `exponents` bits in each 32. Adding one
  /// to an exponent carries into the sign's place only for infinity and NaN.
  static bool are_sound(std::span<const std::byte> floats, std::uint32_t exponents, bool positive) {
    const std::uint32_t ones = exponents & ~(exponents << 1);
    const std::uint32_t signs = exponents + ones;
    const std::uint32_t forbidden = positive ? signs : 0;
    using Words = std::uint32_t __attribute__((vector_size(32)));
    Words found = {};
    for (std::size_t at = 0; at < floats.size(); at += sizeof found) {
      Words words;
      std::memcpy(&words, &floats[at], sizeof words);
      found |= ((words & exponents) + ones) | (words & forbidden);
    }
    std::uint32_t all = 0;
    for (int i = 0; i < 8; ++i) all |= found[i];
    return (all & signs) == 0;
  }

  /// Returns whether all of the chunk went straight into the cache.
  bool scatter(InputFile& input, Index place, const SequenceMap& sequence, Index offset,
               std::span<std::byte> chunk) const {
    iovec targets[most_chunk_blocks];
    std::size_t plain = 0;
    for_blocks(sequence, offset, chunk, [&](const BlockOf& file, const BlockOf& own, Index tokens) {
      if (is_plain_copy(own, file, tokens)) {
        targets[plain++] = {own.planes.codes, to_size(block_bytes_)};
      }
    });
    return plain * to_size(block_bytes_) == chunk.size() &&
           input.scatter(place, {targets, plain}) == std::ssize(chunk);
  }

  /// Calls `use(the file's block, the store's, tokens from its first to the sequence's end)`.
  template <class Use>
  void for_blocks(const SequenceMap& sequence, Index offset, std::span<std::byte> chunk,
                  Use use) const {
    const Index scales = traits(store_.precision).scaled ? code_bytes_ : 0;
    const Index offsets = traits(store_.precision).offset ? (code_bytes_ + block_bytes_) / 2 : 0;
    for (Index at = 0; at < std::ssize(chunk); at += block_bytes_) {
      const Index block = (offset + at) / block_bytes_;
      Index position = start_ + block / store_.heads * block_tokens;
      if (position >= saved_.freed.first) position += saved_.freed.size();
      const Spot spot = is_tail_ ? tail_spot(position) : sequence.at(position);
      std::byte* const start = chunk.data() + at;
      use(BlockOf(file_, {start, start + scales, start + offsets}),
          BlockOf(store_, spot.slot, spot.token, block % store_.heads),
          sequence.extent.length - position);
    }
  }

  StoreView store_;
  StoreView file_;  // only its geometry is set
  Extent saved_;
  Index start_;
  bool is_tail_ = false;
  Index code_bytes_ = 0;
  Index block_bytes_ = 0;
};

/// Calls `use(offset, chunk)` for each chunk of some bytes of a section, while that returns true.
template <class Use>
bool for_chunks(const Section& section, Range bytes, const Buffer<std::byte>& buffer, Use use) {
  for (Index at = bytes.first; at < bytes.end; at += section.chunk_bytes()) {
    if (!use(at,
             std::span(buffer.data(), to_size(lesser(section.chunk_bytes(), bytes.end - at))))) {
      return false;
    }
  }
  return true;
}

/// The sections of a layer, in the file's order, for one of its sequences.
inline std::array<Section, 3> sections_of(const CacheView& view, const SequenceMap& sequence,
                                          const Extent& saved) {
  const Extent coded =
      view.keys.is_by_channel() ? saved.prefix(finished_tokens(saved.length)) : saved;
  return {Section(view.keys, Side::keys, coded), Section::of_tail(view.keys, sequence.tail, saved),
          Section(view.values, Side::values, saved)};
}

}  // namespace kvattn::detail::inline KVATTN_ABI
