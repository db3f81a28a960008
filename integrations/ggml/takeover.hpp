// Turns a graph's nodes of flash attention and of indexers into custom ops, and turns them back.
// For a cache that gets exact tokens, it does the same to the nodes that write it.
//
// Attention thus runs on ggml's threads, and reads ggml's cache in place. A backend of our own
// would be the usual way in, but llama.cpp turns flash attention off for an accelerator's backend.
//
// No result depends on what a tensor holds before its node's turn comes.
#pragma once

#include <variant>
#include <vector>

#include "attention.hpp"
#include "exact_tokens.hpp"
#include "graph_masks.hpp"
#include "indexer.hpp"
#include "row_writer.hpp"

namespace kvattn::ggml {

/// Serves one CPU backend, and so one graph at a time. It keeps its memory for the next.
class Takeover {
 public:
  /// Turns the nodes that kvattn will compute into custom ops. If it throws, for lack of memory, it
  /// has changed none.
  void take(const Host& host, ggml_cgraph* graph);
  /// Turns them back, once ggml has run the graph with that `status`. Returns the run's status.
  ggml_status give_back(ggml_status status) noexcept;

  /// Whether it took any node of the last graph.
  bool took_any() const { return !taken_.empty(); }

  /// The custom op, which ggml calls on each of its threads.
  static void run_node(ggml_tensor* node, int thread, int threads, void* host) noexcept;

 private:
  struct WriteNode {
    ExactLayer* layer;
    std::size_t side;
  };

  /// A node that is a custom op for now, and whose parameters point here.
  struct Taken {
    Takeover* owner;
    ggml_tensor* tensor;
    Operation operation;  // as ggml made it
    std::variant<AttentionNode, IndexerNode, WriteNode> work;
  };

  /// `earlier` are the nodes since the last one of attention.
  void consider(const Host& host, const Node& node, std::span<ggml_tensor* const> earlier);
  void consider(const Host& host, const IndexerNode& node);

  std::vector<Taken> taken_;
  std::vector<ggml_tensor*> earlier_;
  GraphMasks masks_;
  Team::Shared shared_;
  ExactTokens exact_;
  RowWriter writer_;
  PiecewiseAttention attention_;
  Indexer indexer_;
};

}  // namespace kvattn::ggml
