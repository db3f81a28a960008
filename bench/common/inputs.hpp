// A workload's random keys, values and queries, and the right answers for them.
#pragma once

#include <kvattn/attention/options.hpp>
#include <kvattn/testing/tensor.hpp>

#include <map>
#include <string>
#include <vector>

#include "common/sparse_inputs.hpp"
#include "common/stores.hpp"
#include "common/workload.hpp"

namespace kvattn::bench {

using detail::Tensor;
using detail::Tokens;

/// Relative L2 errors of some outputs against float64.
struct Errors {
  double total = 0;       // over the original keys and values
  double arithmetic = 0;  // over what the formats store
  double allowed = 0;     // the most that `arithmetic` may be

  bool acceptable() const { return arithmetic <= allowed; }
};

class Inputs {
 public:
  explicit Inputs(const Workload& workload);

  /// An upper bound on what it takes, while it checks too.
  static Index memory_for(const Workload& workload);

  const Workload& workload() const { return workload_; }
  const SparseInputs& sparse() const { return sparse_; }
  /// For so many query heads, which all have the same sink.
  Options options(Index heads) const;
  const Tensor& queries() const { return query_sets_.front(); }
  /// Those, and as many more as it takes to check 16 rows: the accuracy rules are statistical.
  const std::vector<Tensor>& query_sets() const { return query_sets_; }

  /// The most tokens that one call of `keys` or `values` gives.
  static constexpr Index chunk = 64;
  ConstRows keys(Index sequence, Index first, Index count) const;
  ConstRows values(Index sequence, Index first, Index count) const;

  /// Compares a few heads, spread from the first sequence's first to the last one's last. The
  /// answers are worked out once for each pair of formats, and serve all their layouts.
  /// `outputs` are those of the first query sets.
  Errors check(const std::vector<Tensor>& outputs, Format keys, Format values);

 private:
  struct Spot {
    Index sequence;
    Index head;
  };
  void shape_scores();
  std::vector<Spot> spots() const;
  Tensor rows_at(const Tensor& rows, Spot spot) const;
  Tokens stored_at(Spot spot, Format keys, Format values) const;
  const std::vector<double>& answers(Format keys, Format values);

  Workload workload_;
  SparseInputs sparse_;
  Index key_period_;
  /// Keys and values repeat, so that long contexts need little memory, but with different periods,
  /// so that no pair of them does. Index keys do not, as their scores would tie.
  Tokens pool_;
  Tensor first_keys_;  // for peaked scores: the first chunk of every sequence
  std::vector<float> sinks_;
  std::vector<Tensor> query_sets_;
  std::map<std::string, std::vector<double>> answers_;
};

}  // namespace kvattn::bench
