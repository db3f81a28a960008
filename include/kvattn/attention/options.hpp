// The settings of an attention call.
#pragma once

#include <kvattn/core/index.hpp>

#include <optional>
#include <span>

namespace kvattn {

enum class Arithmetic {
  /// Integer formats round queries and weights, for less error than half of the format's own.
  /// Where the CPU has bf16 dot products, `BF16` rounds them to bf16.
  fast,
  /// Every format is decoded, and all products are float32.
  exact,
  /// As `fast`, but requests of eight rows or more may also round queries, weights and stored
  /// values of any format, for bf16, int16 or int8 products. A row is one query head of one query.
  /// The stated accuracy is for queries, keys and values with magnitudes from about 1e-28 to 1e30.
  ///
  /// Packed tiles take int8 on x86 with VNNI, but for the fine ones of coarse_tiles.hpp; keys only
  /// if their head size is a multiple of 16, up to 1,024. There, requests that are not packed take
  /// int8 weights for `U8` and `U4` values, unless those have the token innermost. Other x86 CPUs
  /// pack in int16, but Zen and Zen 2 gain nothing by that, and take `fast`. `neon_bf16` packs in
  /// bf16.
  relaxed
};

/// Where attention fetches the next tile of keys or values to, while it works on this one.
enum class Prefetch {
  automatic,  // as `default_prefetch()` says
  l1,         // the CPU's first-level cache
  l2,         // its second-level cache
  none        // the CPU's own prefetcher is left to itself
};

/// A score is scaled, then capped; then ALiBi and the request's bias are added.
struct Options {
  /// Multiplies each score; 1 / sqrt(key_dim) if left out. Values that are shared with the keys
  /// need it. Its magnitude may be up to 1e38.
  std::optional<float> scale = {};
  /// No query sees a key after its own position. False is for encoders and cross-attention.
  bool causal = true;
  /// The visible keys up to and including the query's own, causal or not: by default the cache's
  /// window, or all.
  std::optional<Index> window = {};
  /// The visible keys after the query's own, where it is not causal: by default all.
  std::optional<Index> lookahead = {};
  /// The keys at the start that stay visible outside the window: by default the cache's.
  std::optional<Index> keep_first = {};
  /// If not 0, it is from 1e-30 to 1e30, and a score becomes softcap * tanh(score / softcap).
  float softcap = 0;
  /// One for each query head, or none: adds -slope * |position - key|. A slope may be up to 1e18.
  /// Scores are float32, so if every visible key is 100,000 positions away, the error is 4e-4.
  std::span<const float> alibi_slopes = {};
  /// One for each query head, or none: a score that takes its share of the weight, and has no
  /// value. It may be up to 1e38, or minus infinity.
  std::span<const float> sinks = {};
  /// If not empty, gets the natural log of each softmax's sum, as [query][query head], for `merge`.
  /// The sum includes the sink. Without one, a query that sees no key gets minus infinity.
  std::span<float> lse = {};
  Arithmetic arithmetic = Arithmetic::fast;
  /// It changes the speed, and no bit of a result.
  Prefetch prefetch = Prefetch::automatic;
  /// Lets `attend` answer causal queries whose nearest tokens have left the f16 tail: every query
  /// then takes the tokens as `read` gives them. It is for a layer that attends to another layer's
  /// keys, after all of a step's were appended.
  bool accept_coded_past = false;
  /// From 0 to 1: blocks of 16 values with less than this share of the weight may be sampled. 0
  /// reads them all. The first block and the last 65 to 128 tokens are always read. Blocks are
  /// chosen 1,024 tokens at a time, before the whole sum is known, so some lighter ones are read
  /// too.
  ///
  /// `lse` and the returned weights stay as accurate, so the output is no longer those weights
  /// times the values. A NaN in a value of little weight may or may not show in the output. The
  /// choice differs between heads and positions; over keys that do not grow, give each step its own
  /// `Request::position`, or the errors add up. A thread takes at least 1,024 keys of a KV head,
  /// and with fewer such pieces than twice the threads, sampling can be slower than reading all.
  float sample_below = 0;
};

}  // namespace kvattn
