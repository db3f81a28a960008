// Stores rows through a view: all of them or, if any is bad, none.
#pragma once

#include <kvattn/core/executor.hpp>
#include <kvattn/view/channels.hpp>

#include <atomic>
#include <optional>

namespace kvattn::detail::inline KVATTN_ABI {

/// Throws for the first value that the format cannot hold.
[[gnu::cold]] inline void refuse_values(const char* name, const ConstRows& rows,
                                        Precision precision) {
  const simd::DefaultFloatMode mode;
  const float limit = largest_value(precision);
  for (Index i = 0; i < rows.tokens * rows.heads; ++i) {
    Row cell = row_at(rows, i / rows.heads, i % rows.heads);
    for (Index d = 0; d < rows.dim; ++d, cell.data += cell.stride) {
      if (kernels().is_within(cell, 1, limit)) continue;
      float value = 0;
      kernels().convert_row(cell, float_row(&value), 1);
      fail({name, " hold ", value, " at token ", i / rows.heads, ", head ", i % rows.heads,
            ", dim ", d, "; ", traits(precision).name, " takes finite values of magnitude up to ",
            limit});
    }
  }
}

/// Writes checked rows, cut into shares of consecutive (token, head) pairs.
class Writer {
 public:
  Writer(const CacheView& view, const ConstRows& keys, const ConstRows& values, Index tokens,
         ExecutorRef executor)
      : keys_(keys), values_(values), executor_(executor) {
    check_rows("keys", keys, tokens, view.keys.heads, view.keys.geometry().dim);
    if (view.values.is_shared() != is_left_out(values)) {
      fail({is_left_out(values) ? "values are missing; only those shared with the keys may be"
                                : "values are given, but this cache's are shared with its keys; "
                                  "pass the keys alone"});
    }
    if (!is_left_out(values)) {
      check_rows("values", values, tokens, view.keys.heads, view.values.dim());
    }
    pairs_ = checked_product(tokens, keys.heads);
    shares_ = useful_threads(executor.threads(), checked_product(pairs_, keys.dim + values.dim),
                             least_values_per_thread);
    check_values(view.keys.precision, view.values.precision);
  }

  /// The requests take the rows in order, from position `first` on or else as their sequences' last
  /// tokens. `view` must hold those positions; it then cannot fail.
  void write(const CacheView& view, Batch batch, std::optional<Index> first = {}) const {
    executor_.run(shares_, [&](int share) {
      const simd::DefaultFloatMode mode;
      const Request* next = batch.data();
      Index end = 0;  // of the rows of the requests before that
      SequenceMap sequence;
      Index shift = 0;  // from a row to its position
      for_pairs(share, [&](Index token, Index head) {
        const bool starts = token >= end;
        if (starts) {
          while (token >= end) end += next++->queries;
          sequence = find_sequence(view, next[-1].sequence);
          shift = (first ? *first + next[-1].queries : sequence.extent.length) - end;
        }
        const Spot spot = sequence.at(token + shift);
        if (next[-1].queries == 1) prefetch_heads(view, spot, head, starts);
        if (!view.keys.is_by_channel()) {
          encode(view.keys, row_at(keys_, token, head), spot, head);
        } else if ((token + shift + 1) % tile_tokens == 0) {
          finish_tile({view.keys, sequence}, {end - next[-1].queries, token + 1}, shift, head);
        }
        if (!view.values.is_shared()) encode(view.values, row_at(values_, token, head), spot, head);
      });
    });
    // Last of all: tiles were finished from the old tails, and an executor that threw spared them.
    if (view.keys.is_by_channel()) write_tails(view, batch);
  }

 private:
  static constexpr Index least_values_per_thread = 8192;
  static constexpr Index heads_ahead = 7;

  template <class Visit>
  void for_pairs(int share, Visit visit) const {
    const Index each = ceil_div(pairs_, shares_);
    for (Index i = share * each; i < lesser(pairs_, (share + 1) * each); ++i) {
      visit(i / keys_.heads, i % keys_.heads);
    }
  }

  void check_values(Precision key_precision, Precision value_precision) const {
    const float key_limit = largest_value(key_precision);
    const float value_limit = largest_value(value_precision);
    std::atomic<bool> bad = false;
    executor_.run(shares_, [&](int share) {
      const simd::DefaultFloatMode mode;
      for_pairs(share, [&](Index token, Index head) {
        if (!kernels().is_within(row_at(keys_, token, head), keys_.dim, key_limit) ||
            !kernels().is_within(row_at(values_, token, head), values_.dim, value_limit)) {
          bad.store(true, std::memory_order_relaxed);
        }
      });
    });
    if (!bad.load(std::memory_order_relaxed)) return;
    refuse_values("keys", keys_, key_precision);
    refuse_values("values", values_, value_precision);
  }

  /// A decoded token goes to cold lines, which its stores alone would wait for one by one. This
  /// asks for those of a later head or, as a request `starts`, of all heads up to that one.
  static void prefetch_heads(const CacheView& view, Spot spot, Index head, bool starts) {
    const Index last = lesser(head + heads_ahead, view.keys.heads - 1);
    for (Index h = starts ? head : head + heads_ahead; h <= last; ++h) {
      if (!view.keys.is_by_channel()) prefetch_token(view.keys, spot, h);
      if (!view.values.is_shared()) prefetch_token(view.values, spot, h);
    }
  }

  [[gnu::noinline]] static void prefetch_token(const StoreView& store, Spot spot, Index head) {
    const Geometry& geometry = store.geometry();
    const Planes token = store.token_at(spot.slot, spot.token, head);
    const auto prefetch = [](const std::byte* first, Index count, Index stride) {
      for (Index at = 0; at < count * stride; at += greater(stride, cache_line)) {
        simd::prefetch(address_of(first) + at);
      }
    };
    prefetch(token.codes, geometry.groups * geometry.columns, geometry.column_stride);
    if (!traits(store.precision).scaled) return;
    prefetch(token.scales, geometry.groups, geometry.scale_group_stride);
    prefetch(token.offsets, geometry.groups, geometry.scale_group_stride);
  }

  static void encode(const StoreView& store, const Row& row, Spot spot, Index head) {
    store.kernels->encode(store.geometry(), row, store.token_at(spot.slot, spot.token, head));
  }

  /// The tile ends with a request's `rows` so far, and what comes before them is in the tail.
  [[gnu::noinline]] void finish_tile(const ChannelKeys& keys, Range rows, Index shift,
                                     Index head) const {
    keys.finish_tile(rows.end + shift - tile_tokens, head, [&](Index position) {
      const Index row = position - shift;
      return row < rows.first ? keys.tail_row(position, head) : row_at(keys_, row, head);
    });
  }

  [[gnu::noinline]] void write_tails(const CacheView& view, Batch batch) const {
    const simd::DefaultFloatMode mode;
    Index end = 0;
    for (const Request& request : batch) {
      end += request.queries;
      const SequenceMap sequence = find_sequence(view, request.sequence);
      const Index length = sequence.extent.length;
      for (Index t = greater(tail_start(length), length - request.queries); t < length; ++t) {
        for (Index head = 0; head < keys_.heads; ++head) {
          ChannelKeys(view.keys, sequence).keep(t, head, row_at(keys_, t + end - length, head));
        }
      }
    }
  }

  const ConstRows& keys_;
  const ConstRows& values_;
  ExecutorRef executor_;
  Index pairs_ = 0;
  int shares_ = 1;
};

inline CacheView checked_for_writing(const WritableCacheView& view) {
  check_view(view);
  if (view.keys.flaw != nullptr || view.values.flaw != nullptr) {
    const bool in_keys = view.keys.flaw != nullptr;
    fail({"cannot write to the view; its ", in_keys ? "keys" : "values", " have ",
          in_keys ? view.keys.flaw : view.values.flaw});
  }
  return view;
}

}  // namespace kvattn::detail::inline KVATTN_ABI

namespace kvattn::inline KVATTN_ABI {

/// Encodes [tokens][heads][dim] keys and values into a sequence, from position `first` on. The
/// lengths are the caller's to update. Throws ArgumentError, having written nothing.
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

/// Encodes each request's `queries` rows as the last tokens of its sequence: the view's lengths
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
