// The fixed parts of a prompt file, as docs/prompt-files.md specifies them.
#pragma once

#include <kvattn/format/format_text.hpp>
#include <kvattn/pages/marks.hpp>
#include <kvattn/prompt/checksum.hpp>
#include <kvattn/view/tails.hpp>

namespace kvattn::detail::inline KVATTN_ABI {

inline constexpr char prompt_magic[] = "\x89KVATTN\n";
inline constexpr Index prompt_version = 3;
/// A file has this version only if it has states or marks, in a part after its keys and values.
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
  char magic[8];
  Index version;
  Index layers;
  Index model_bytes;
  Index ids;
};

/// That part goes on with the bytes of each state, the marks, and the states themselves.
struct ExtrasRecord {
  Index length;
  Index states;
  Index marks;
};

/// The recurrent states of a sequence, in the order of their layers.
using States = std::span<const std::span<std::byte>>;

struct StoreRecord {
  Index dim;
  Index precision;  // the format's `file_number`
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

struct LayerRecord {
  Index heads;
  StoreRecord keys;
  StoreRecord values;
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
