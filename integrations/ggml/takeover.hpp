// Runs a graph with its flash attention nodes turned into custom ops, and turns them back.
#pragma once

#include <atomic>
#include <deque>
#include <vector>

#include "attention.hpp"

namespace kvattn::ggml {

/// Serves one CPU backend, and so one graph at a time. It keeps its memory for the next.
class Takeover {
 public:
  /// Turns the nodes that kvattn will compute into custom ops. If it throws, for lack of memory, it
  /// has changed none.
  void take(const Host& host, ggml_cgraph* graph);
  /// Turns them back, once ggml has run the graph with that `status`. Returns the run's status.
  ggml_status give_back(ggml_status status) noexcept;

  /// The custom op, which ggml calls on each of its threads.
  static void run_node(ggml_tensor* node, int thread, int threads, void* host) noexcept;

 private:
  enum class Stage { waiting, preparing, prepared };

  /// A node that is a custom op for now, and whose parameters point here.
  struct Taken {
    Takeover* owner;
    Node node;
    const Survey* survey;
    Stage stage = Stage::waiting;  // atomic while the graph runs
  };

  void consider(const Host& host, const Node& node);
  const Survey& survey_of(const Host& host, const Node& node);
  void prepare_once(Taken& taken, int threads) noexcept;

  std::vector<Taken> taken_;
  std::deque<Survey> surveys_;
  std::size_t surveyed_ = 0;  // how many of the surveys belong to the current graph
  Attention attention_;
};

}  // namespace kvattn::ggml
