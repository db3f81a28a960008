// From which lengths an entry can go on as if it had never been longer, and which entry is best.
#pragma once

#include <kvattn/model/entry.hpp>

namespace kvattn::detail::inline KVATTN_ABI {

/// The greatest length, up to `wanted`, that a kind's window and tails allow. Another kind may not
/// allow that one.
inline Index resume_point(const LayerKind& kind, const KindTokens& tokens, Index wanted) {
  if (!kind.retention.is_met_by(tokens.extent.prefix(wanted))) return tokens.extent.freed.first;
  if (cuts_losslessly(kind.formats, tokens.history, tokens.tail_length, wanted)) return wanted;
  if (!kind.has_lag()) return round_down(wanted, tile_tokens);
  return lesser(wanted - 1, kind.formats.keys.info->exact.head);
}

/// Whether the exact tokens of every layer allow that cut.
inline bool cuts_losslessly(const ModelLayout& layout, const Entry& entry, Index length) {
  for (Index k = 0; k < layout.count_kinds(); ++k) {
    const KindTokens& tokens = entry.kind(k);
    if (!cuts_losslessly(layout.kind(k).formats, tokens.history, tokens.tail_length, length)) {
      return false;
    }
  }
  return true;
}

/// The greatest length, up to `wanted`, that all layers and the marks allow. Without states, it
/// is a multiple of the index keys' pool, as only a state can hold the tokens of an unfinished
/// pool.
inline Index resume_point(const ModelLayout& layout, const Entry& entry, Index wanted) {
  wanted = lesser(wanted, entry.offered());
  for (Index tried = -1; wanted != tried;) {
    tried = wanted;
    wanted = entry.all_marks().whole_prefix(wanted);
    if (!layout.has_states()) wanted -= wanted % layout.pool();
    if (wanted == entry.length) return wanted;
    if (layout.has_states()) return 0;
    for (Index k = 0; k < layout.count_kinds(); ++k) {
      wanted = resume_point(layout.kind(k), entry.kind(k), wanted);
    }
  }
  return wanted;
}

struct Resumption {
  Entry* entry = nullptr;  // null if none was found
  Index length = 0;
};

/// A search for the longest prefix of some ids that an entry can go on from.
struct PrefixSearch {
  IdPlace place;
  Marks marks;
  Index more_than = 0;
  bool is_saved_only = false;  // and then only an entry that ends close to that prefix

  Resumption run(const ModelLayout& layout) const {
    Resumption best{nullptr, more_than};
    PrefixIndex::search(place, more_than, [&](Prefix& prefix, Index common) {
      auto& entry = static_cast<Entry&>(prefix);
      if (!entry.is_written || (is_saved_only && entry.is_needed)) return best.length;
      common = lesser(common, marks.first_difference(entry.all_marks()));
      const Index length = resume_point(layout, entry, common);
      if (length > best.length && (!is_saved_only || entry.is_used_by(length))) {
        best = {&entry, length};
      }
      return best.length;
    });
    return best.entry != nullptr ? best : Resumption{};
  }
};

}  // namespace kvattn::detail::inline KVATTN_ABI
