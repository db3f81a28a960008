// An *entry* is all that a model holds of a sequence at one length.
//
// It is a live sequence, or a step's copy of one, or it is *saved*: a checkpoint or a released
// sequence, which may be evicted. Entries share pieces, and copy one before they change it.
#pragma once

#include <kvattn/model/model_layout.hpp>
#include <kvattn/pages/marks.hpp>
#include <kvattn/pages/prefix_index.hpp>

namespace kvattn::detail::inline KVATTN_ABI {

inline constexpr Page no_piece = -1;

/// An entry's tokens in the layers of one kind.
struct KindTokens : NamedSequence {
  Page tail = no_piece;  // `exact` points to it
  /// The length that the tail and the history are for. A cut leaves both as they are while others
  /// share the tail, and so needs no room. They are mended when the tail is copied.
  Index tail_length = 0;

  bool needs_mending() const { return tail_length > extent.length; }
};

/// The tree of draft tokens that an entry ends with.
struct DraftTree {
  struct Node {
    std::int32_t id;
    Index parent;
  };

  Index start = 0;
  Buffer<Node> nodes = {};

  /// Whether the edit keeps one path from a root, whose keys are then those of plain decoding.
  bool is_path(const Edit& edit) const {
    if (nodes.size() == 0 || edit.first < start) return false;
    for (Index position = start, parent = -1; position < edit.length; ++position) {
      const Index node = edit.source(position) - start;
      if (nodes[node].parent != std::exchange(parent, node)) return false;
    }
    return true;
  }
};

/// Its `place` has the ids that it offers for reuse. Those are all of them, unless an edit, a cut
/// that lost accuracy, a draft tree or a mark stops them short.
struct Entry : Prefix {
  Index length = 0;
  std::vector<KindTokens> kinds = {};
  Page states = no_piece;
  Buffer<TokenMark> marks = {};  // those of a live sequence may lie ahead of it
  DraftTree draft = {};
  Index prompt_length = largest_size;  // if `create` was given one
  bool is_written = true;              // or else a step has yet to write its tokens

  Index bytes = 0;          // of its bookkeeping, as last counted
  Entry* source = nullptr;  // the saved entry that it went on from, which its steps keep recent
  Index references = 1;     // its owner's, and those of the entries whose source it is
  Entry* older = nullptr;   // these two are set while it is saved
  Entry* newer = nullptr;
  Index last_use = 0;
  bool is_turn = false;  // of a chat: it has an answer or a source, and no prompts part at it
  Index request = -1;    // a live sequence's number in the batch of an open step

  Index offered() const { return place.length; }
  /// Whether a use of so many of its tokens is a use of it. All prompts share their first few.
  bool is_used_by(Index tokens) const { return length - tokens <= 2 * model_page_size; }
  Marks all_marks() const { return marks.span(); }
  KindTokens& kind(Index number) { return kinds[to_size(number)]; }
  const KindTokens& kind(Index number) const { return kinds[to_size(number)]; }

  /// What an entry's lists count for in the budget. It allows for their room to grow.
  static Index bytes_for(Index kinds, Index pages, Index marks_and_nodes) {
    return 512 + 384 * kinds + page_bytes * pages + mark_bytes * marks_and_nodes;
  }
  static constexpr Index page_bytes = 8;
  static constexpr Index mark_bytes = 48;
};

}  // namespace kvattn::detail::inline KVATTN_ABI
