// The shapes that are measured: one layer of a model, at some point of decoding.
#pragma once

#include <kvattn/attention/options.hpp>
#include <kvattn/core/request.hpp>

#include <span>
#include <string>

#include "common/sparsity.hpp"

namespace kvattn::bench {

/// The `sample_below` that is timed.
inline constexpr double usual_sample_below = 0.008;

/// How a query's scores are spread.
enum class Spread {
  normal,  // N(0, 1), which leaves next to no block of values light
  flat,    // all about equal
  /// N(0, 1), but the first token outweighs thousands of others, and a few more are heavy. About
  /// a third of the blocks of values are then read at `usual_sample_below`, as in a real model.
  peaked
};

struct Workload {
  std::string name;
  Index batch = 1;
  Index query_heads = 0;
  Shape shape;
  Index tokens = 0;    // in each sequence, the step's own included
  Index capacity = 0;  // 0 means tokens
  /// Whether the cache has left the CPU's caches between steps, as it has when other layers run.
  bool cold = true;
  Index queries = 1;    // for each sequence
  bool latent = false;  // values are shared with the keys
  Index window = 0;     // 0 for none, like the next
  float softcap = 0;
  bool sinks = false;
  Arithmetic arithmetic = Arithmetic::fast;
  Index layers = 1;  // in the whole model
  /// Whether an append that finishes a tile, and so quantizes it, counts as the one in 64 that it
  /// is.
  bool averages_appends = false;
  Spread scores = Spread::normal;
  /// With a pool, `tokens` and `capacity` count the stored keys. It is only for single queries.
  Sparsity sparsity = {};

  /// Whether values are stored apart from the keys.
  bool has_values() const { return !latent && !sparsity.is_indexer; }

  Index room() const { return detail::greater(capacity, tokens); }
  /// The keys that a query reads.
  Index visible() const {
    const Index most = sparsity.is_selected() ? sparsity.count() * sparsity.block : window;
    return most > 0 ? detail::lesser(most, tokens) : tokens;
  }
};

std::span<const Workload> workloads();

/// Throws ArgumentError, listing the known names.
Workload find_workload(const std::string& name);

}  // namespace kvattn::bench
