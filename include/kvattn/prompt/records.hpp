// The fixed parts of a prompt file, as docs/prompt-files.md specifies them.
#pragma once

#include <kvattn/format/format_text.hpp>
#include <kvattn/prompt/checksum.hpp>
#include <kvattn/view/cache_view.hpp>

namespace kvattn::detail::inline KVATTN_ABI {

inline constexpr char prompt_magic[] = "\x89KVATTN\n";
inline constexpr Index newest_prompt_version = 2;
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

struct StoreRecord {
  Index dim;
  Index precision;  // the format's `file_number`
  Index group;

  static constexpr Index shared = -1;  // as the precision of values that lie within the keys

  static StoreRecord of(const StoreView& store) {
    if (store.is_shared()) return {store.dim(), shared, 0};
    return {store.geometry().dim, store.info->file_number, store.format().group};
  }
  bool operator==(const StoreRecord&) const = default;

  std::string format_name() const {
    if (precision == shared) return "shared with the keys";
    for (const FormatInfo* const info : Formats::infos) {
      if (info->file_number == precision) return to_text(Format{info->precision, group});
    }
    return "in an unknown format";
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
            view.ledger.retention.window};
  }

  /// Whether a real sequence could have this extent, if its window frees tokens by that `multiple`.
  bool is_sound(Index multiple) const {
    const auto [first, end] = extent.freed;
    if (extent.length < 0 || extent.length > largest_size) return false;
    if (window < 0 || window > largest_size) return false;
    if (first == 0 && end == 0) return true;
    return first >= 0 && first < end && end <= extent.length - window &&
           (first | end) % multiple == 0;
  }
};

/// The oldest version that has the formats of all layers, so that older releases load what they
/// can.
inline Index prompt_version(std::span<const LayerRecord> layers) {
  for (const LayerRecord& layer : layers) {
    const Index newest = greater(layer.keys.precision, layer.values.precision);
    if (newest >= Compact4Traits::file_number) return 2;
  }
  return 1;
}

static_assert(sizeof(Preamble) == 40 && sizeof(LayerRecord) == 88);

}  // namespace kvattn::detail::inline KVATTN_ABI
