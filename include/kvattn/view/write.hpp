// Stores tokens through a view: all of them or, if any is bad, none.
#pragma once

#include <kvattn/core/executor.hpp>
#include <kvattn/view/runs.hpp>

#include <atomic>
#include <optional>

namespace kvattn::detail::inline KVATTN_ABI {

/// Throws for the first value that the format cannot hold.
KVATTN_COLD inline void refuse_values(const char* name, const ConstRows& rows,
                                      const FormatInfo& format) {
  const simd::DefaultFloatMode mode;
  for (Index i = 0; i < rows.tokens * rows.heads; ++i) {
    Row cell = row_at(rows, i / rows.heads, i % rows.heads);
    for (Index d = 0; d < rows.dim; ++d, cell.data += cell.stride) {
      if (kernels().is_within(cell, 1, format.largest)) continue;
      float value[most_lanes];
      kernels().load_rows(as_list(cell), 1, 1, value, 0);
      fail({name, " hold ", value[0], " at token ", i / rows.heads, ", head ", i % rows.heads,
            ", dim ", d, "; ", format.name, " takes finite values of magnitude up to ",
            format.largest});
    }
  }
}

/// Whether all values of some (token, head) `pairs`, which count by token and then by head, are
/// numbers of at most this magnitude.
inline bool are_within(const ConstRows& rows, Range pairs, float limit) {
  if (is_left_out(rows)) return true;
  const bool heads_abut = rows.head_stride == rows.dim * rows.dim_stride;
  for (Index i = pairs.first, count = 1; i < pairs.end; i += count) {
    const Index head = i % rows.heads;
    if (heads_abut) count = lesser(rows.heads - head, pairs.end - i);
    if (!kernels().is_within(row_at(rows, i / rows.heads, head), count * rows.dim, limit)) {
      return false;
    }
  }
  return true;
}

/// Writes checked tokens, cut into shares of consecutive (token, head) pairs.
class Writer {
 public:
  Writer(const CacheView& view, const ConstRows& keys, const ConstRows& values, Index tokens,
         ExecutorRef executor)
      : keys_(keys), values_(values), executor_(executor) {
    check_rows("keys", keys, tokens, view.keys.heads, view.keys.geometry().dim);
    check_has_values(view, values);
    if (view.values.is_shared_with_keys() != is_left_out(values)) {
      fail({is_left_out(values) ? "values are missing; only those shared with the keys may be"
                                : "values are given, but this cache's are shared with its keys; "
                                  "pass the keys alone"});
    }
    if (!is_left_out(values)) check_rows("values", values, tokens, keys.heads, view.values.dim());
    check_values(*view.keys.info, *view.values.info, shares_of(tokens));
  }

  /// The requests take the tokens in order, from position `first` on or else as their sequences'
  /// last tokens. With `parts`, each writes only that range of its tokens, after the earlier ones.
  /// `view` must hold the positions; it then cannot fail.
  void write(const CacheView& view, Batch batch, std::optional<Index> first = {},
             std::span<const Range> parts = {}) const {
    const Shares shares = shares_of(count_tokens(parts));
    const Target target{view, batch, first, parts};
    executor_.run(shares.count,
                  [&](int share) { write_runs(target, shares.pairs_of(share), /*exact=*/false); });
    // Exact runs come last. Bodies were encoded from what they held, and they must stay as they
    // were if the executor throws.
    if (has_exact_tokens(view)) write_runs(target, {0, shares.pairs}, /*exact=*/true);
  }

  /// As `write`, to the exact runs alone.
  void write_exact(const CacheView& view, Batch batch, std::optional<Index> first,
                   std::span<const Range> parts) const {
    write_runs({view, batch, first, parts}, {0, count_tokens(parts) * keys_.heads}, /*exact=*/true);
  }

 private:
  static constexpr Index least_values_per_thread = 8192;

  struct Shares {
    Index pairs;
    int count;

    Range pairs_of(int share) const {
      const Index each = ceil_div(pairs, count);
      return {share * each, lesser(pairs, (share + 1) * each)};
    }
  };

  /// The arguments of `write`.
  struct Target {
    const CacheView& view;
    Batch batch;
    std::optional<Index> first;
    std::span<const Range> parts;
  };

  Index count_tokens(std::span<const Range> parts) const {
    Index tokens = parts.empty() ? keys_.tokens : 0;
    for (const Range part : parts) tokens += part.size();
    return tokens;
  }

  Shares shares_of(Index tokens) const {
    const Index pairs = checked_product(tokens, keys_.heads);
    const Index values = checked_product(pairs, keys_.dim + values_.dim);
    return {pairs, useful_threads(executor_.threads(), values, least_values_per_thread)};
  }

  void check_values(const FormatInfo& keys, const FormatInfo& values, Shares shares) const {
    std::atomic<bool> bad = false;
    executor_.run(shares.count, [&](int share) {
      const simd::DefaultFloatMode mode;
      const Range pairs = shares.pairs_of(share);
      if (!are_within(keys_, pairs, keys.largest) || !are_within(values_, pairs, values.largest)) {
        bad.store(true, std::memory_order_relaxed);
      }
    });
    if (!bad.load(std::memory_order_relaxed)) return;
    refuse_values("keys", keys_, keys);
    refuse_values("values", values_, values);
  }

  /// Writes some pairs to the runs that are `exact`, or to those that are not.
  KVATTN_NOINLINE void write_runs(const Target& target, Range pairs, bool exact) const {
    const simd::DefaultFloatMode mode;
    const CacheView& view = target.view;
    Index next_token = 0;
    Index next_pair = 0;
    for (std::size_t i = 0; i < target.batch.size(); ++i) {
      const Request& request = target.batch[i];
      const Range part = target.parts.empty() ? Range{0, request.queries} : target.parts[i];
      const Index token = std::exchange(next_token, next_token + request.queries);
      const Index pair = std::exchange(next_pair, next_pair + part.size() * keys_.heads);
      const Range own = pairs.within({pair, next_pair});
      if (own.empty()) continue;
      SequenceMap sequence = find_sequence(view, request.sequence);
      const Index start = target.first.value_or(sequence.extent.length - request.queries);
      const NewTokens tokens{{start + part.first, start + part.end},
                             start - token,
                             {own.first - pair, own.end - pair},
                             exact};
      sequence.extent.length = tokens.positions.end;  // as the runs lie after this part
      write_side(view.keys, sequence, keys_, tokens);
      write_side(view.values, sequence, values_, tokens);
    }
  }

  /// A request's tokens, and what of them is to be written now.
  struct NewTokens {
    Range positions;
    Index shift;  // from a token of the batch to its position
    Range pairs;  // by head, and then by token: the order in which attention deals its work
    bool exact;

    Range heads_at(Index position) const {
      const Index count = positions.size();
      if (count == 1) return pairs;
      const Index later = positions.end - 1 - position;
      return {(pairs.first + later) / count, (pairs.end + later) / count};
    }
  };

  static void write_side(const StoreView& store, const SequenceMap& sequence, const ConstRows& rows,
                         const NewTokens& tokens) {
    if (store.has_exact_tokens()) {
      const Runs runs(store, sequence);
      for (const Run& run : runs.stored()) {
        if (run.is_exact() != tokens.exact) continue;
        run.stripe == 1 ? write_tokens(run, rows, tokens) : write_stripes(runs, rows, tokens);
      }
    } else if (!tokens.exact && !store.is_shared_with_keys()) {
      write_tokens(only_run(store, sequence), rows, tokens);
    }
  }

  KVATTN_NOINLINE static void write_tokens(const Run& run, const ConstRows& rows,
                                           const NewTokens& tokens) {
    const Index head_stride = rows.head_stride * element_bytes(rows.precision);
    const Range own = tokens.positions.within(run.holds);
    for (Index at = own.first; at < own.end; ++at) {
      const Range heads = tokens.heads_at(at);
      if (heads.empty()) continue;
      if (tokens.positions.size() == 1) run.prefetch(at, heads);  // its lines are cold
      run.write_token(at, heads, row_at(rows, at - tokens.shift, heads.first), head_stride);
    }
  }

  KVATTN_NOINLINE static void write_stripes(const Runs& runs, const ConstRows& rows,
                                            const NewTokens& tokens) {
    const Range own = tokens.positions.within(runs.body().holds);
    for (Index at = own.first; at < own.end; ++at) {
      const Range heads = tokens.heads_at(at);
      if (heads.empty()) continue;
      runs.body().write(at, heads, [&](Index position, Index head) {
        // A stripe may start with tokens of an earlier append, which have waited in the tail.
        if (position < tokens.positions.first) return runs.tail().row(position, head);
        return row_at(rows, position - tokens.shift, head);
      });
    }
  }

  const ConstRows& keys_;
  const ConstRows& values_;
  ExecutorRef executor_;
};

inline CacheView checked_for_writing(const WritableCacheView& view) {
  check_view(view);
  for (const auto& [name, flaw] :
       {std::pair("keys", view.keys.flaw), {"values", view.values.flaw}}) {
    if (flaw != nullptr) fail({"cannot write to the view; its ", name, " have ", flaw});
  }
  return view;
}

}  // namespace kvattn::detail::inline KVATTN_ABI

namespace kvattn::inline KVATTN_ABI {

/// Encodes [tokens][heads][dim] keys and values into a sequence, from position `first` on. The
/// lengths are the caller's to update. Throws ArgumentError, having written nothing; strides that
/// make elements overlap are one cause.
inline void write(const WritableCacheView& view, Index sequence, Index first, const ConstRows& keys,
                  const ConstRows& values = {}, detail::ExecutorRef executor = {}) {
  const CacheView whole = detail::checked_for_writing(view);
  const detail::SequenceMap map = detail::find_sequence(whole, sequence);
  detail::check_range("the number of tokens to write", keys.tokens, 0, map.room);
  detail::check_range("first", first, 0, map.room - keys.tokens);
  detail::check_held(whole, map, {first, first + keys.tokens});
  detail::Writer(whole, keys, values, keys.tokens, executor)
      .write(whole, {{sequence, keys.tokens}}, first);
}

/// Encodes each request's `queries` tokens as the last ones of its sequence: the view's lengths
/// count them already, as they must for attention. Throws ArgumentError, having written nothing.
inline void write(const WritableCacheView& view, detail::Batch batch, const ConstRows& keys,
                  const ConstRows& values = {}, detail::ExecutorRef executor = {}) {
  const CacheView whole = detail::checked_for_writing(view);
  const Index tokens = detail::count_appended_rows(batch);
  for (const Request& request : batch) {
    const detail::SequenceMap map = detail::find_sequence(whole, request.sequence);
    const Index length = map.extent.length;
    if (request.queries > length) {
      detail::fail({"sequence ", request.sequence, " has a length of ", length, " for ",
                    request.queries, " new tokens; add them to the view's lengths first"});
    }
    detail::check_held(whole, map, {length - request.queries, length});
  }
  detail::Writer(whole, keys, values, tokens, executor).write(whole, batch);
}

}  // namespace kvattn::inline KVATTN_ABI
