#include "survey.hpp"

#include <algorithm>
#include <bit>
#include <utility>

namespace kvattn::ggml {
namespace {

constexpr Index tile_keys = 64;

Index count_tiles(Index tokens) { return (tokens + tile_keys - 1) / tile_keys; }

/// The tensor that has the mask's values already, or null. llama.cpp and whisper.cpp may fill a
/// float32 mask, and cast it in the graph.
const ggml_tensor* given_mask(const ggml_tensor* mask, const Host& host) {
  if (mask == nullptr || host.is_given(*mask)) return mask;
  if (!host.is_cast(*mask)) return nullptr;
  const ggml_tensor* const source = mask->src[0];
  const bool is_twin = source->type == GGML_TYPE_F32 && source->nb[0] == sizeof(float) &&
                       std::ranges::equal(source->ne, mask->ne);
  return is_twin && host.is_given(*source) && host.is_readable(*source) ? source : nullptr;
}

template <class Cell>
Index count_visible(const Cell* cells, Index count, Cell minus_infinity) {
  if (count < tile_keys) return count - std::count(cells, cells + count, minus_infinity);
  Cell hidden = 0;  // as narrow as the cells, and in a loop of fixed length, so that it vectorizes
  for (Index i = 0; i < tile_keys; ++i) {
    hidden = static_cast<Cell>(hidden + (cells[i] == minus_infinity ? 1 : 0));
  }
  return tile_keys - hidden;
}

}  // namespace

Survey::Subject::Subject(const Node& node)
    : mask(node.mask),
      rows(node.rows),
      tokens(node.keys->ne[1]),
      queries(node.queries->ne[1]),
      sequences(node.queries->ne[3]) {}

void Survey::reset(const Node& node, const Host& host) {
  subject_ = Subject(node);
  mask_ = node.rows == nullptr ? node.mask : &row_mask_.spread(node);
  tokens_ = node.rows == nullptr ? subject_.tokens : mask_->ne[0];
  const Index queries = subject_.queries * subject_.sequences;
  runs_.clear();
  runs_.reserve(static_cast<std::size_t>(queries));
  visible_ = tiles_ = 0;
  const ggml_tensor* const mask = node.rows == nullptr ? given_mask(mask_, host) : mask_;
  if (mask == nullptr) {
    for (Index i = 0; i < subject_.sequences; ++i) runs_.push_back({i, subject_.queries});
    visible_ = queries * tokens_;
    tiles_ = queries * count_tiles(tokens_);
  } else if (mask->type == GGML_TYPE_F16) {
    read<std::uint16_t>(*mask, hidden_half);
  } else {
    read<std::uint32_t>(*mask, 0xff800000);
  }
}

template <class Cell>
void Survey::read(const ggml_tensor& mask, Cell minus_infinity) {
  seen_.reserve(std::bit_ceil(static_cast<std::size_t>(count_tiles(subject_.tokens))));
  seen_.resize(static_cast<std::size_t>(count_tiles(tokens_)));
  for (Index sequence = 0; sequence < subject_.sequences; ++sequence) {
    for (Index query = 0; query < subject_.queries; ++query) {
      const auto* const row =
          cells_at<Cell>(mask, static_cast<std::size_t>(query) * mask.nb[1] +
                                   static_cast<std::size_t>(sequence % mask.ne[3]) * mask.nb[3]);
      Index shared = 0;  // tiles that it and the query before both see
      Index apart = 0;   // and that only one of them does
      Index first = 0;
      for (char& seen : seen_) {
        const Index visible = count_visible(row + first, tokens_ - first, minus_infinity);
        const bool before = std::exchange(seen, visible > 0 ? 1 : 0) != 0;
        shared += before && visible > 0 ? 1 : 0;
        apart += before != (visible > 0) ? 1 : 0;
        tiles_ += seen;
        visible_ += visible;
        first += tile_keys;
      }
      // A causal mask, or a window, moves on by a tile at each end.
      if (query == 0 || apart > shared / 2 + (shared > 0 ? 2 : 0)) runs_.push_back({sequence, 0});
      ++runs_.back().queries;
    }
  }
}

bool Survey::favours_ggml(const Node&) const { return false; }

}  // namespace kvattn::ggml
