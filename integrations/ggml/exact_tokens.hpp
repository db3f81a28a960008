// f16 copies of the latest tokens of a coarse cache, beside ggml's own.
//
// A program may restore, shift or reuse its cache without any node that kvattn sees. So each copy
// also has the bytes that the cache got for it, and counts only while the cache still has those.
#pragma once

#include <kvattn/core/memory.hpp>

#include <array>
#include <list>
#include <optional>
#include <span>
#include <vector>

#include "node.hpp"

namespace kvattn::ggml {

/// The keys or the values of one layer: a row for each token, in which its heads follow each other.
struct CacheSide {
  std::byte* data = nullptr;  // null for values that are shared with the keys
  const CacheType* type = nullptr;
  Index numbers = 0;  // in a row

  Index row_bytes() const { return data == nullptr ? 0 : type->row_bytes(numbers); }
  std::byte* row(Index number) const { return data + number * row_bytes(); }
  bool operator==(const CacheSide&) const = default;
};
using CacheSides = std::array<CacheSide, 2>;

/// The whole cache that a node views a part of.
struct CacheRows {
  CacheSides sides;
  Index first;   // the row of the node's first token
  Index stride;  // from one of its streams to the next

  /// None unless it is coarse, and laid out as llama.cpp's.
  static std::optional<CacheRows> of(const Node& node);
};

/// Memory for copies of one size. All layers share it, so that the copies of a whole prompt, which
/// are needed only until its attention is done, exist only once.
class CopyPool {
 public:
  explicit CopyPool(Index copy_bytes) : copy_bytes_(copy_bytes) {}

  Index copy_bytes() const { return copy_bytes_; }
  Index size() const { return memory_.bytes() / copy_bytes_; }
  std::byte* at(std::int32_t copy) const { return memory_.data() + copy * copy_bytes_; }

  /// Makes room to take so many. All copies may move.
  void reserve(Index count);
  std::int32_t take();
  void give_back(std::int32_t copy) { free_.push_back(copy); }

 private:
  Index copy_bytes_;
  detail::Memory memory_;
  std::vector<std::int32_t> free_;
};

/// What a node's queries make of a token that has a copy.
enum class Fate : std::uint8_t { unseen, kept, outdated };

/// The copies of one layer. Its tokens are numbered in the order in which they were written.
class ExactLayer {
 public:
  // Between nodes, it keeps these tokens of each chat, for so many chats.
  static constexpr Index first_tokens = 16;
  static constexpr Index latest_tokens = 128;
  static constexpr Index most_tokens = 8 * (first_tokens + latest_tokens);

  ExactLayer(const CacheSides& sides, CopyPool& pool) : sides_(sides), pool_(pool) {}
  ExactLayer(const ExactLayer&) = delete;
  ExactLayer& operator=(const ExactLayer&) = delete;
  ~ExactLayer();

  static Index copy_bytes(const CacheSides& sides);
  const CacheSides& sides() const { return sides_; }

  /// Each token's row of the cache.
  std::span<const Index> rows() const { return rows_; }
  /// How many of the last tokens were added since `settle` was called.
  Index fresh() const { return fresh_; }
  std::int32_t copy_of(Index token) const { return tokens_[detail::to_size(token)].copy; }
  /// The copies as a cache of one slot, whose tokens `copy_of` names.
  CacheView view(const Node& node) const;

  /// Makes these rows, which rise, the last tokens, in the order of `as_written`. If it throws, it
  /// has changed nothing.
  void add(std::span<const Index> rising, std::span<const Index> as_written);

  // Threads may call these two at once, for different tokens.

  /// Copies one side of a token, whose `numbers` the cache has just got.
  void copy(Index token, std::size_t side, const float* numbers) const;
  /// Whether a token's copy is whole, and the cache still has its bytes. If not, it is stale.
  bool check(Index token);

  void drop_stale();
  /// After a node: drops the outdated tokens, and the longest unseen ones if there are too many.
  void settle(std::span<const Fate> fates);

 private:
  struct Token {
    std::int32_t copy;
    std::int64_t last_seen;  // by the clock; -1 if it is to be dropped
  };

  /// A copy holds both sides in f16, both sides' bytes, and a flag for each side that it has.
  Index halves_at(std::size_t side) const;
  Index bytes_at(std::size_t side) const;
  Index flag_at(std::size_t side) const { return bytes_at(2) + static_cast<Index>(side); }

  void drop_excess();

  CacheSides sides_;
  CopyPool& pool_;
  std::vector<Index> rows_;
  std::vector<Token> tokens_;
  Index fresh_ = 0;
  std::int64_t clock_ = 0;
};

/// The copies of all the caches that one backend has computed attention over.
class ExactTokens {
 public:
  /// Call it before the nodes of each graph. It forgets the caches that have long been out of use.
  void start_graph();
  /// A layer is valid until the next graph. Returns null if there is none.
  ExactLayer* find(const CacheSides& sides);
  ExactLayer& find_or_add(const CacheSides& sides);

 private:
  struct Used {
    ExactLayer layer;
    std::int64_t last_use = 0;

    Used(const CacheSides& sides, CopyPool& pool) : layer(sides, pool) {}
  };

  std::list<CopyPool> pools_;
  std::list<Used> layers_;
  std::int64_t uses_ = 0;
};

}  // namespace kvattn::ggml
