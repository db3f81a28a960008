// A request's tree of draft tokens, numbered so that one comparison finds an ancestor.
#pragma once

#include <kvattn/core/buffer.hpp>

namespace kvattn::detail::inline KVATTN_ABI {

struct TreeNode {
  Index depth = 0;
  Range subtree = {};  // in preorder: its own number, and then those of its descendants

  /// Whether it is `node`, or an ancestor of that.
  bool leads_to(const TreeNode& node) const { return subtree.contains(node.subtree.first); }
};

inline void check_parents(std::span<const Index> parents, Index queries) {
  if (std::ssize(parents) != queries) {
    fail({"parents has ", parents.size(), " entries; it must have one for each of the ", queries,
          " queries, or none"});
  }
  for (Index i = 0; i < queries; ++i) {
    const Index parent = parents[to_size(i)];
    if (parent < -1 || parent >= i) {
      fail({"the parent of query ", i, " is ", parent, "; it must be an earlier query, or -1"});
    }
  }
}

/// Adds a node for each query to `all`, which has the room, and returns the first.
KVATTN_NOINLINE inline const TreeNode* add_tree(Buffer<TreeNode>& all,
                                                std::span<const Index> parents, Index queries) {
  check_parents(parents, queries);
  // NOLINTBEGIN(clang-analyzer-core.NullDereference): it cannot see that `all` has the room
  TreeNode* const nodes = all.data() + all.size();
  for (const Index parent : parents) all.add({parent < 0 ? 0 : nodes[parent].depth + 1, {0, 1}});
  // First each subtree's size. Then each node extends its parent's range by that much.
  for (Index i = queries; i-- > 0;) {
    const Index parent = parents[to_size(i)];
    if (parent >= 0) nodes[parent].subtree.end += nodes[i].subtree.end;
  }
  Index roots_end = 0;
  for (Index i = 0; i < queries; ++i) {
    const Index parent = parents[to_size(i)];
    Index& end = parent < 0 ? roots_end : nodes[parent].subtree.end;
    const Index first = std::exchange(end, end + nodes[i].subtree.end);
    nodes[i].subtree = {first, first + 1};
  }
  // NOLINTEND(clang-analyzer-core.NullDereference)
  return nodes;
}

}  // namespace kvattn::detail::inline KVATTN_ABI
