// The format of a prompt file, and its records. section.hpp specifies the keys and values in it.
//
// Numbers are little-endian, and an `Index` is an int64. A file has three or four parts. Each is
// followed by the 8-byte XXH64 (seed 0) of its bytes, and nothing is padded.
//
// 1. The preamble: a `Preamble`.
// 2. The description: a `LayerRecord` for each layer; a history for each layer; the fingerprint as
//    a uint64; the token ids as int32; and the model's name.
// 3. The body: for each layer, its keys and then its values.
// 4. Only in version 4, the extras: an `ExtrasRecord`; each state's size in bytes, as an int64;
//    each mark's first token and end as int64, and its key as a uint64; and the states themselves,
//    unless the length is 0.
//
// A history is thirteen int64, the fields of `History`. An empty range is {0, 0}.
//
//   0        the first token that an edit has changed, or 2^56 for none
//   1        the least length that the sequence was cut to, or 2^56 for none
//   2        the tail's tokens before this position were decoded from codes; or 0
//   3, 4     a range that holds all keys which were encoded twice and have no pin
//   5, 6     the same for the keys that one edit encoded again in more than two tiles
//   7 to 12  the ranges of three pins. Each starts with its tile, but a compact format's never
//            before token 16
//
// Version 4 is written if the sequence has recurrent states or marks. Its layers are those that
// store keys, and there may be none. Any other sequence is written as version 3.
//
// Versions 1 and 2 are only read. Their description has no histories and no fingerprint, so their
// body has no pins. Version 1 has no compact formats.
#pragma once

#include <kvattn/format/format_text.hpp>
#include <kvattn/pages/marks.hpp>
#include <kvattn/prompt/checksum.hpp>
#include <kvattn/view/tails.hpp>

namespace kvattn::detail::inline KVATTN_ABI {

inline constexpr char prompt_magic[] = "\x89KVATTN\n";
inline constexpr Index prompt_version = 3;
inline constexpr Index prompt_version_with_extras = 4;
inline constexpr Index longest_model_name = 4096;
inline constexpr Index checksum_bytes = 8;

template <class T>
std::span<const std::byte> bytes_of(const T& record) {
  static_assert(std::has_unique_object_representations_v<T>);
  return std::as_bytes(std::span(&record, 1));
}

/// Every version starts with these 40 bytes and their checksum.
struct Preamble {
  char magic[8];  // 89 4B 56 41 54 54 4E 0A
  Index version;
  Index layers;
  Index model_bytes;  // of the model's name: at most 4,096
  Index ids;          // the number of token ids
};

struct ExtrasRecord {
  Index length;  // of the sequence
  Index states;  // the number of recurrent states
  Index marks;   // the number of marks
};

/// The recurrent states of a sequence, in the order of their layers.
using States = std::span<const std::span<std::byte>>;

/// A layer's keys or values. Values that are shared with the keys (MLA) are {dim, -1, 0}, and have
/// nothing in the body. So are the absent values of index keys, with a dim of 0.
struct StoreRecord {
  Index dim;  // the head size
  /// The format's `file_number`. 0 to 8 are f32, f16, bf16, u8, s8, u4, s4, compact4 and compact3.
  Index precision;
  /// The group size. It is `dim` for floats, -2 for by-channel keys, and -1 for a compact format.
  Index group;

  static constexpr Index in_keys = -1;  // as the precision of values that are shared with the keys

  static StoreRecord of(const StoreView& store) {
    if (store.is_shared_with_keys()) return {store.dim(), in_keys, 0};
    return {store.geometry().dim, store.info->file_number, store.format().group};
  }
  bool operator==(const StoreRecord&) const = default;

  std::optional<Format> format() const {
    for (const FormatInfo* const info : Formats::infos) {
      if (info->file_number == precision) return Format{info->precision, group};
    }
    return {};
  }

  std::string format_name() const {
    if (precision == in_keys) return dim == 0 ? "absent" : "shared with the keys";
    const std::optional<Format> known = format();
    return known ? to_text(*known) : "in an unknown format";
  }
};

/// Eleven int64.
struct LayerRecord {
  Index heads;  // KV heads
  StoreRecord keys;
  StoreRecord values;
  /// The length; the first token that a window has freed; and the position after the last such
  /// token. The last two are multiples of 16, and both 0 if none was freed.
  Extent extent;
  Index window;  // of the cache that it came from; 0 for none

  static LayerRecord of(const CacheView& view, const Extent& extent) {
    return {view.keys.heads, StoreRecord::of(view.keys), StoreRecord::of(view.values), extent,
            view.owner.retention.window};
  }

  /// Whether a real sequence could have this extent.
  bool is_sound() const {
    const auto [first, end] = extent.freed;
    if (extent.length < 0 || extent.length > largest_size) return false;
    if (window < 0 || window > largest_size) return false;
    if (first == 0 && end == 0) return true;
    return first >= 0 && first < end && end <= extent.length - window &&
           (first | end) % block_tokens == 0;
  }
};

/// A sequence's history without what no longer matters, so that equal tokens make equal files.
inline History history_to_save(const CacheView& view, const SequenceMap& sequence, Index ids) {
  History history = *sequence.history;
  const Index length = sequence.extent.length;
  if (history.first_moved >= length) history.first_moved = largest_size;
  const Index described = history.described_by(ids, length);
  if (history.first_cut != described || described >= lesser(ids, length)) {
    history.first_cut = largest_size;
  }
  if (history.decoded_end <= first_original(view, {}, length)) history.decoded_end = 0;
  return history;
}

/// Whether a real sequence of that `length` could have this history, with such `keys`.
inline bool is_sound(const History& history, Index length, const StoreView& keys) {
  if (history.first_moved < 0 || history.first_cut < 0) return false;
  if (history.decoded_end < 0 || history.decoded_end > length) return false;
  const auto is_none = [](Range range) { return range.first == 0 && range.end == 0; };
  const auto is_within = [&](Range range, Index end) {
    return keys.has_pins && range.first >= 0 && range.first < range.end && range.end <= end;
  };
  for (const Range pin : history.pins) {
    if (is_none(pin)) continue;
    if (!is_within(pin, length)) return false;
    const Index tile = round_down(pin.first, tile_tokens);
    if (pin.first != greater(tile, keys.info->exact.head) || pin.end > tile + tile_tokens) {
      return false;
    }
  }
  return (is_none(history.worn) || is_within(history.worn, length)) &&
         (is_none(history.worn_by_edits) || is_within(history.worn_by_edits, length));
}

/// Before version 3, by-channel keys of every width had two tiles in their tail.
constexpr Index first_in_old_tail(Index length) {
  return tail_start({.tail = 2 * tile_tokens}, length);
}

static_assert(sizeof(Preamble) == 40 && sizeof(LayerRecord) == 88 && sizeof(History) == 104);
static_assert(sizeof(ExtrasRecord) == 24 && sizeof(TokenMark) == 24);

}  // namespace kvattn::detail::inline KVATTN_ABI
