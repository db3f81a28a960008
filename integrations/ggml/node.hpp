// A flash attention node, by the names of its parts.
#pragma once

#include <kvattn/view/cache_view.hpp>

#include "cache_types.hpp"
#include "tensors.hpp"

namespace kvattn::ggml {

struct Node {
  Node(const Host& host, ggml_tensor& node);

  /// Why kvattn cannot compute it, or null if it can. It reads no tensor's contents.
  const char* obstacle(const Host& host) const;

  // The rest is for a node without an obstacle.

  /// Whether the values are the first dims of the keys, as in MLA.
  bool shares_keys() const;
  /// Throws ArgumentError if kvattn refuses the keys or values.
  CacheView view() const;

  Index sequences() const { return queries->ne[3]; }
  Index columns() const { return rows == nullptr ? keys->ne[1] : rows->ne[0]; }
  Index gqa_ratio() const { return queries->ne[2] / keys->ne[2]; }

  /// A query's row of the mask, as the bits of halves.
  const std::uint16_t* mask_row(Index sequence, Index query) const {
    return reinterpret_cast<const std::uint16_t*>(
        along(*mask, 1, query, along(*mask, 3, sequence % mask->ne[3], mask->data)));
  }
  /// The token for each column of a sequence's mask, or null if that is the column itself.
  const std::int32_t* row_list(Index sequence) const {
    if (rows == nullptr) return nullptr;
    return reinterpret_cast<const std::int32_t*>(along(*rows, 1, sequence, rows->data));
  }
  /// Where a sequence's keys are, along their last axis.
  Index stream(Index sequence) const { return rows == nullptr ? sequence : 0; }

  /// Into how many pieces it must be cut for each to be one call of attention. That needs evenly
  /// spaced queries, and the same visible keys in all heads.
  Index pieces() const;

  ggml_tensor* output;         // [dim, head, query, sequence]
  const ggml_tensor* queries;  // [dim, query, head, sequence]
  const ggml_tensor* keys;     // [dim, token, KV head, sequence or 1]
  const ggml_tensor* values;   // the same
  const ggml_tensor* mask;     // [column, query, head, sequence], or null; the last two may repeat
  const ggml_tensor* sinks;    // [head], or null
  const ggml_tensor* rows;     // [column, sequence], or null: each column's token
  const CacheType* key_type;   // null if it is unknown, like the next
  const CacheType* value_type;
  Operation operation;  // as ggml made it
  float scale;
  float softcap;
};

/// One sequence of a node, and one query head if each has its own mask.
class Piece {
 public:
  Piece(const Node& whole, Index number);
  Piece(const Piece&) = delete;
  Piece& operator=(const Piece&) = delete;

  const Node& node() const { return node_; }

 private:
  ggml_tensor output_;
  ggml_tensor sources_[rows_source + 1] = {};
  Node node_;
};

}  // namespace kvattn::ggml
