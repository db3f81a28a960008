// The keys that a request selects: checked by the plan, and put in order by the thread that reads
// them.
//
// A key's rank is its place among all that a sorted list of entries stands for. Jobs with a
// selection are cut into splits by rank, as others are by position.
#pragma once

#include <kvattn/attention/visibility.hpp>

#include <bit>

namespace kvattn::detail::inline KVATTN_ABI {

/// A block smaller than the stores' makes listed tiles, which have each token's address.
inline bool is_listed(const Selection& selection) {
  return selection.count > 0 && selection.block < block_tokens;
}

/// The entries of one query and KV head, of so many `heads`.
inline std::span<const std::int32_t> entries_of(const Selection& selection, Index query, Index head,
                                                Index heads) {
  const Index list = selection.per_head ? query * heads + head : query;
  return selection.entries.subspan(to_size(list * selection.count), to_size(selection.count));
}

/// Returns the selection, with its block cut to the sequence's length. The cache need hold only the
/// keys that a query both selects and sees.
KVATTN_NOINLINE inline Selection checked_selection(Selection selection, const CacheView& view,
                                                   const SequenceMap& sequence, Index queries,
                                                   const Visibility& visibility) {
  check_range("selection.count", selection.count, 1);
  check_range("selection.block", selection.block, 1);
  const Index heads = selection.per_head ? view.keys.heads : 1;
  const Index each = checked_product(heads, selection.count);
  if (std::ssize(selection.entries) != checked_product(queries, each)) {
    fail({"the size of selection.entries is ", selection.entries.size(), "; it must be ",
          queries * each, ", which is queries times count",
          selection.per_head ? " times KV heads" : ", as per_head is false"});
  }
  const Index length = sequence.extent.length;
  const Index block = selection.block = lesser(selection.block, greater(1, length));
  const Index blocks = ceil_div(length, block);
  const bool may_lack = has_tables(view) || !sequence.extent.freed.empty();
  for (Index query = 0; query < queries; ++query) {
    const VisibleKeys visible = visibility.to_any({query, query + 1});
    for (const Index entry : selection.entries.subspan(to_size(query * each), to_size(each))) {
      if (entry < -1 || entry >= blocks) {
        fail({"query ", query, " selects entry ", entry, "; in ", length,
              " tokens it must be below ", blocks, ", and at least 0, or -1 to pad"});
      }
      if (!may_lack || entry < 0) continue;
      for (const Range shown : {visible.kept, visible.recent}) {
        check_held(view, sequence, shown.within({entry * block, (entry + 1) * block}));
      }
    }
  }
  return selection;
}

/// Writes each entry once, in rising order, and then -1 up to their number. `to` has room for twice
/// as many. It is a radix sort, as comparing would take longer than reading the keys.
KVATTN_NOINLINE inline void sort_entries(std::span<const std::int32_t> entries, std::int32_t* to) {
  std::span<std::int32_t> sorted(to, entries.size());
  std::size_t count = 0;
  std::int32_t bits = 0;  // that any entry has set
  for (const std::int32_t entry : entries) {
    if (entry < 0) continue;
    sorted[count++] = entry;
    bits |= entry;
  }
  sorted = sorted.first(count);
  for (int shift = 0; shift < 32 && bits >> shift != 0; shift += 8) {
    std::size_t starts[257] = {};
    for (const std::int32_t entry : sorted) ++starts[(entry >> shift & 255) + 1];
    for (int digit = 0; digit < 256; ++digit) starts[digit + 1] += starts[digit];
    std::int32_t* const other = sorted.data() == to ? to + entries.size() : to;
    for (const std::int32_t entry : sorted) other[starts[entry >> shift & 255]++] = entry;
    sorted = {other, count};
  }
  count = 0;
  for (const std::int32_t entry : sorted) {
    if (count == 0 || to[count - 1] != entry) to[count++] = entry;
  }
  while (count < entries.size()) to[count++] = -1;
}

/// Those keys of some ranks that are `visible`, in order.
struct SelectedKeys {
  const std::int32_t* sorted = nullptr;
  Index block = 0;
  Range ranks = {};
  VisibleKeys visible = {};

  /// The next successive keys, or none at the end.
  Range front() {
    while (!ranks.empty()) {
      const Index entry =
          opaque(block) == 1 ? ranks.first : ranks.first / block;  // dividing is slow
      if (sorted[entry] < 0) break;
      const Index offset = ranks.first - entry * block;
      const Index first = sorted[entry] * block + offset;
      const Range keys{first, first + lesser(block - offset, ranks.size())};
      Range shown = keys.within(visible.kept);
      if (shown.empty()) shown = keys.within(visible.recent);
      pop(shown.empty() ? keys.size() : shown.first - first);
      if (!shown.empty()) return shown;
    }
    return {};
  }

  /// Moves past so many keys of the `front`.
  void pop(Index count) { ranks.first += count; }
};

}  // namespace kvattn::detail::inline KVATTN_ABI
