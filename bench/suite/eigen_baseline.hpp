// Attention as an engine without a fused kernel does it: GEMM, softmax, GEMM, on Eigen in float32.
#pragma once

#include <kvattn/core/memory.hpp>

#include "common/inputs.hpp"

namespace kvattn::bench {

/// It is given what kvattn has: the same threads, huge pages, one product for all the query heads
/// of a KV head, and no allocation in a step.
class EigenBaseline {
 public:
  /// Fills its arrays, and checks both variants. Throws Error if one disagrees with the reference.
  EigenBaseline(Inputs& inputs, int threads);

  /// With `transpose_values`, each step first copies V into [dim][token] form. `threads` is at most
  /// the number that it was made for.
  void attend(bool transpose_values, int threads);

 private:
  void attend_head(Index sequence, Index head, bool transpose_values, float* scratch);
  float* keys(Index sequence, Index head) const;  // [token][dim], and the values after them

  const Inputs* inputs_;
  int threads_;
  Index scratch_floats_;
  detail::Memory cache_;
  detail::Memory scratch_;
  Tensor outputs_;
};

}  // namespace kvattn::bench
