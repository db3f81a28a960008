// One choice of stores, filled with a workload's tokens and ready to be timed.
#pragma once

#include <string>
#include <variant>
#include <vector>

#include "common/inputs.hpp"
#include "common/packed_cache.hpp"
#include "common/team.hpp"
#include "common/timing.hpp"

namespace kvattn::bench {

struct CacheChoice {
  StoreChoice keys;
  StoreChoice values;
  bool packed = false;  // in a `PackedCache`, for plain orders
  Index page_size = 0;  // in shuffled pages of this size; 0 for none

  const StoreChoice& of(detail::Side side) const {
    return side == detail::Side::keys ? keys : values;
  }
  std::string name() const {
    return "keys " + keys.name() + ", values " + values.name() + (packed ? ", packed" : "");
  }

  /// Codes and scales, over all heads, without padding.
  Index bytes_per_token(const Shape& shape) const;
  /// What one step's attention must read.
  Index bytes_read(const Workload& workload) const;
  /// What the cache takes. Throws if the formats cannot hold the shape.
  Index bytes(const Workload& workload) const;
};

struct Measurement {
  CacheChoice choice;
  Samples append;
  Samples attention;  // or an indexer's choice
  Samples step;       // both together
  Errors errors;
  std::string key_kernels;
  std::string value_kernels;
  double read_seconds = 0;  // the read limit; 0 if it was not measured

  double gigabytes_per_second(const Workload& workload) const {
    return static_cast<double>(choice.bytes_read(workload)) / attention.median() / 1e9;
  }
  double share_of_read_limit() const { return read_seconds / attention.median(); }
};

class Candidate {
 public:
  using Cache = std::variant<AnyDenseCache, AnyPagedCache, PackedCache>;

  /// Fills the cache and takes a step. Throws Error if that disagrees with the reference.
  Candidate(const CacheChoice& choice, Inputs& inputs, int threads);
  /// The same, in an empty cache that the caller made for that choice.
  Candidate(const CacheChoice& choice, Inputs& inputs, int threads, Cache cache);

  /// Times one step: appending each sequence's last tokens again, and attention.
  void sample();
  /// Times attention alone, with those options, and adds the time to `samples`.
  void sample_attention(Prefetch prefetch, Samples& samples, double sample_below = 0);
  /// Whether `usual_sample_below` changes attention's results.
  bool can_sample();

  const Measurement& measurement() const { return measurement_; }
  CacheView view() const;

 private:
  void append(detail::Batch batch, const ConstRows& keys, const ConstRows& values);
  /// Appends each sequence's last tokens again, so many places `earlier`.
  void append(Index earlier = 0);
  void take_back(Index earlier);
  void sample_append();
  /// Or selects keys, for an indexer.
  void attend(const Tensor& queries, Prefetch prefetch = Prefetch::automatic,
              double sample_below = 0);
  void inspect_attention(Inputs& inputs);
  void inspect_indexer();

  const Inputs* inputs_;
  Options options_;
  Team threads_;
  Cache cache_;
  std::vector<Request> batch_;
  Tokens newest_;
  Tensor outputs_;
  Tensor merged_;  // for compressed keys: the outputs with those of the layer's window
  std::vector<float> lse_;
  std::vector<std::int32_t> entries_;  // an indexer's choice
  Measurement measurement_;
};

}  // namespace kvattn::bench
