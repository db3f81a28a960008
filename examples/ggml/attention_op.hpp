// kvattn as a custom op of ggml, in place of ggml_flash_attn_ext.
#pragma once

#include <kvattn/interop/ggml.hpp>
#include <kvattn/kvattn.hpp>

#include <ggml.h>

#include <algorithm>
#include <cmath>
#include <exception>
#include <new>
#include <string>
#include <vector>

/// One layer's attention. It may be built into many graphs, if they run one at a time. They refer
/// to it, so it must outlive them and stay where it is.
class AttentionOp {
 public:
  /// `threads` is the most that will compute a graph. Only the mask knows the queries' positions,
  /// so `options.causal` is ignored, and the other options that need them are an ArgumentError.
  AttentionOp(const kvattn::Options& options, int threads) : options_(options), threads_(threads) {
    options_.causal = false;
    if (options.window || options.lookahead || !options.alibi_slopes.empty()) {
      throw kvattn::ArgumentError("AttentionOp takes no window, lookahead or ALiBi; use the mask");
    }
  }
  AttentionOp(const AttentionOp&) = delete;
  AttentionOp& operator=(const AttentionOp&) = delete;

  /// Takes and gives the tensors that ggml_flash_attn_ext does. The mask may be null.
  ggml_tensor* build(ggml_context* context, ggml_tensor* q, ggml_tensor* k, ggml_tensor* v,
                     ggml_tensor* mask) {
    // A custom op has no set-up phase and no barrier. But ggml has a barrier after each node, so
    // one node plans, and the next one works.
    auto* const link = new (ggml_new_buffer(context, sizeof(Link))) Link{this, nullptr};
    ggml_tensor* inputs[] = {nullptr, q, k, v, mask};
    const int count = mask == nullptr ? 4 : 5;
    inputs[0] =
        ggml_custom_4d(context, GGML_TYPE_F32, 1, 1, 1, 1, inputs + 1, count - 1, plan, 1, link);
    link->output = ggml_custom_4d(context, GGML_TYPE_F32, v->ne[0], q->ne[2], q->ne[1], q->ne[3],
                                  inputs, count, work, GGML_N_TASKS_MAX, this);
    return link->output;
  }

  /// Why the last run's output is NaN; empty if it went well.
  const std::string& error() const { return error_; }

 private:
  /// Tells the planning node where the next one writes. It lives in the graph's context.
  struct Link {
    AttentionOp* op;
    ggml_tensor* output;
  };

  static void plan(ggml_tensor* node, int thread, int, void* link) {
    if (thread != 0) return;  // ggml calls a node on every thread, even if it asked for one task
    const auto [op, output] = *static_cast<Link*>(link);
    try {
      op->prepare(node->src[0], node->src[1], node->src[2], node->src[3], output);
      op->error_.clear();
    } catch (const std::exception& error) {  // it cannot pass through ggml
      op->error_ = error.what();
      std::fill_n(static_cast<float*>(output->data), ggml_nelements(output), NAN);
    }
  }

  static void work(ggml_tensor*, int thread, int threads, void* self) {
    auto& op = *static_cast<AttentionOp*>(self);
    if (op.error_.empty()) op.plan_.work(thread, threads);
  }

  void prepare(const ggml_tensor* q, const ggml_tensor* k, const ggml_tensor* v,
               const ggml_tensor* mask, ggml_tensor* output) {
    requests_.clear();
    for (kvattn::Index sequence = 0; sequence < q->ne[3]; ++sequence) {
      requests_.push_back({.sequence = k->ne[3] == 1 ? 0 : sequence, .queries = q->ne[1]});
      if (mask != nullptr) requests_.back().bias = kvattn::bias_from_ggml(mask, sequence, q->ne[1]);
    }
    plan_.prepare(kvattn::view_from_ggml(k, v), requests_, kvattn::queries_from_ggml(q),
                  kvattn::outputs_from_ggml(output), options_, threads_);
  }

  kvattn::Options options_;
  int threads_;
  std::vector<kvattn::Request> requests_;
  kvattn::Plan plan_;
  std::string error_;
};
