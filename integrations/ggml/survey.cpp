#include "survey.hpp"

#include <algorithm>
#include <bit>
#include <cstring>

namespace kvattn::ggml {
namespace {

// Costs, in units of one query head's products with one key and value.
constexpr Index group_cost = 16;
constexpr Index reading_cost = 2;  // of a key and its value, for each group
constexpr Index masking_cost = 3;  // on top, if the mask is not zero for all of the group

/// Without the CPU's own instruction, std::popcount would be a call.
Index count_bits(Word x) {
  x -= x >> 1 & 0x5555555555555555;
  x = (x & 0x3333333333333333) + (x >> 2 & 0x3333333333333333);
  return static_cast<Index>(((x + (x >> 4)) & 0x0f0f0f0f0f0f0f0f) * 0x0101010101010101 >> 56);
}

Index cost_of(Index rows, std::span<const Columns> columns) {
  Index keys = 0;
  Index masked = 0;
  for (const Columns& some : columns) {
    keys += count_bits(some.seen);
    masked += count_bits(some.seen & ~some.plain);
  }
  // Many rows take the matrix kernels, at two thirds of the cost.
  const Index products = std::min(rows, std::max<Index>(32, rows * 2 / 3));
  return group_cost + keys * (reading_cost + products) + masked * masking_cost;
}

/// For 64 cells, of which most masks have only one value.
Columns read_cells(const std::uint16_t* cells) {
  std::uint16_t differences = 0;
  for (Index i = 0; i < word_bits; ++i) differences |= cells[i] ^ cells[0];
  if (differences == 0) {
    return {cells[0] == hidden_half ? 0 : ~Word{0}, cells[0] == 0 ? ~Word{0} : 0};
  }

  std::uint8_t kinds[word_bits];
  for (Index i = 0; i < word_bits; ++i) {
    kinds[i] =
        static_cast<std::uint8_t>((cells[i] == hidden_half ? 0 : 1) + (cells[i] == 0 ? 2 : 0));
  }
  Columns columns{0, 0};
  for (Index i = 0; i < word_bits; i += 8) {
    Word eight = 0;
    std::memcpy(&eight, kinds + i, sizeof eight);
    const auto lowest_bits = [](Word x) {
      return (x & 0x0101010101010101) * 0x0102040810204080 >> 56;
    };
    columns.seen |= lowest_bits(eight) << i;
    columns.plain |= lowest_bits(eight >> 1) << i;
  }
  return columns;
}

/// For the first 64 of `count` cells. Missing cells count as hidden.
Columns read_columns(const std::uint16_t* cells, Index count) {
  if (count >= word_bits) return read_cells(cells);
  std::uint16_t padded[word_bits];
  std::fill(std::copy_n(cells, count, padded), std::end(padded), hidden_half);
  return read_cells(padded);
}

}  // namespace

bool is_too_sparse(const Host& host, const Node& node) {
  const ggml_tensor* const mask = node.mask;
  if (mask == nullptr ||
      !host.has_op(mask->view_src == nullptr ? *mask : *mask->view_src, "NONE")) {
    return false;
  }
  // For a prompt in floats, ggml computes whole tiles of keys, however few of them are seen.
  const ggml_type type = node.keys->type;
  if (node.queries->ne[1] >= 64 && node.values->type == type &&
      (type == GGML_TYPE_F16 || type == GGML_TYPE_F32)) {
    return false;
  }
  // What a node, and each of its queries, costs us before any key is read.
  const Index heads = node.queries->ne[2];
  const Index queries = node.sequences() * node.queries->ne[1];
  const Index for_query = 32 + (mask->ne[2] > 1 ? 96 * heads : 16 * node.keys->ne[2]);
  const Index least_keys = (for_query + 256 / queries) / heads;

  constexpr Index most_samples = 8;
  for (Index i = queries - 1; i >= 0; i -= detail::ceil_div(queries, most_samples)) {
    const std::uint16_t* const row =
        node.mask_row(i / node.queries->ne[1], i % node.queries->ne[1]);
    Index keys = 0;
    Index end = 0;
    for (Index first = 0; first < node.columns() && keys < least_keys; first += word_bits) {
      const Word seen = read_columns(row + first, node.columns() - first).seen;
      keys += count_bits(seen);
      if (seen != 0) end = first + word_bits - std::countl_zero(seen);
    }
    // A query that sees every key up to its last is not sparse: its chat has only just begun.
    if (keys >= least_keys || keys == end) return false;
  }
  return true;
}

void Survey::read(const Node& node) {
  words_ = detail::to_size(detail::ceil_div(node.columns(), word_bits));
  own_.resize(words_);
  groups_.clear();
  columns_.clear();
  const Index queries = node.queries->ne[1];
  for (Index sequence = 0; sequence < node.sequences(); ++sequence) {
    const std::size_t first = groups_.size();
    for (Index query = 0; query < queries; ++query) {
      if (query == 0 || node.mask != nullptr) read_query(node, sequence, query);
      if (query > 0 && belongs_to_last_group(node.gqa_ratio())) {
        ++groups_.back().queries;
        Columns* last = &columns_[columns_.size() - words_];
        for (const Columns& own : own_) last++->add(own);
      } else {
        groups_.push_back({sequence, query, 1});
        columns_.insert(columns_.end(), own_.begin(), own_.end());
      }
    }
    if (groups_.size() > first + 1) consider_joining(first, node.gqa_ratio());
  }
}

void Survey::read_query(const Node& node, Index sequence, Index query) {
  static constexpr std::uint16_t zeros[word_bits] = {};
  const std::uint16_t* const row = node.mask == nullptr ? nullptr : node.mask_row(sequence, query);
  const Index columns = node.columns();
  Index first = 0;
  for (Columns& own : own_) {
    own = read_columns(row == nullptr ? zeros : row + first, columns - first);
    first += word_bits;
  }
}

bool Survey::belongs_to_last_group(Index gqa_ratio) const {
  Index common = 0;
  Index added = 0;   // by the query
  Index unseen = 0;  // by it
  Index masked = 0;  // from now on
  const Columns* last = &columns_[columns_.size() - words_];
  for (const Columns& own : own_) {
    const Columns theirs = *last++;
    if (own.seen == theirs.seen && own.seen + 1 <= 1) {  // as in most words: all columns, or none
      common += own.seen == 0 ? 0 : word_bits;
      continue;
    }
    common += count_bits(own.seen & theirs.seen);
    added += count_bits(own.seen & ~theirs.seen);
    unseen += count_bits(theirs.seen & ~own.seen);
    masked += count_bits(theirs.plain & ~own.seen);
  }
  // A prompt's query adds its own token, which the kernels skip for the earlier ones.
  const Index wasted = std::max<Index>(0, added - 1) * groups_.back().queries + unseen;
  return wasted * gqa_ratio + (added + masked) * masking_cost <= common * reading_cost + group_cost;
}

void Survey::consider_joining(std::size_t first, Index gqa_ratio) {
  QueryGroup all{groups_[first].sequence, 0, 0};
  Index apart = 0;
  std::ranges::fill(own_, Columns{0, ~Word{0}});
  for (std::size_t group = first; group < groups_.size(); ++group) {
    const std::span<const Columns> columns = columns_of(group);
    for (std::size_t i = 0; i < words_; ++i) own_[i].add(columns[i]);
    all.queries += groups_[group].queries;
    apart += cost_of(groups_[group].queries * gqa_ratio, columns);
  }
  if (apart <= cost_of(all.queries * gqa_ratio, own_)) return;
  groups_.resize(first);
  groups_.push_back(all);
  columns_.resize(first * words_);
  columns_.insert(columns_.end(), own_.begin(), own_.end());
}

}  // namespace kvattn::ggml
