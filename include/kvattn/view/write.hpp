// Stores rows through a view: all of them or, if any is bad, none.
#pragma once

#include <kvattn/core/executor.hpp>
#include <kvattn/view/cache_view.hpp>

#include <atomic>

namespace kvattn::detail::inline KVATTN_ABI {

/// Where one request's rows go.
struct Destination {
  Index sequence;
  Index first;  // position
  Index tokens;
};

/// Throws for the first value that the format cannot hold.
[[gnu::cold]] inline void refuse_values(const char* name, const ConstRows& rows,
                                        Precision precision) {
  const float limit = largest_value(precision);
  for (Index i = 0; i < rows.tokens * rows.heads; ++i) {
    Row cell = row_at(rows, i / rows.heads, i % rows.heads);
    for (Index d = 0; d < rows.dim; ++d, cell.data += cell.stride) {
      if (is_within(cell, 1, limit)) continue;
      float value = 0;
      convert_row(cell, float_row(&value), 1);
      fail({name, " hold ", value, " at token ", i / rows.heads, ", head ", i % rows.heads,
            ", dim ", d, "; ", traits(precision).name, " takes finite values of magnitude up to ",
            limit});
    }
  }
}

/// Writes checked rows, cut into shares of consecutive (token, head) pairs.
class Writer {
 public:
  Writer(const WritableCacheView& view, const ConstRows& keys, const ConstRows& values,
         Index tokens, ExecutorRef executor)
      : view_(view), keys_(keys), values_(values), executor_(executor) {
    check_rows("keys", keys, tokens, view.keys.heads, view.keys.geometry().dim);
    check_rows("values", values, tokens, view.keys.heads, view.values.geometry().dim);
    pairs_ = checked_product(tokens, keys.heads);
    shares_ = useful_threads(executor.threads(), checked_product(pairs_, keys.dim + values.dim),
                             least_values_per_thread);
    check_values();
  }

  /// `destinations` take the rows in order. It cannot fail.
  void write(std::span<const Destination> destinations) const {
    executor_.run(shares_, [&](int share) {
      Index row = 0;  // the first of *to
      const Destination* to = destinations.data();
      for_pairs(share, [&](Index token, Index head) {
        for (; token >= row + to->tokens; ++to) row += to->tokens;
        const Index position = to->first + token - row;
        encode(view_.keys, row_at(keys_, token, head), to->sequence, position, head);
        encode(view_.values, row_at(values_, token, head), to->sequence, position, head);
      });
    });
  }

 private:
  static constexpr Index least_values_per_thread = 8192;

  template <class Visit>
  void for_pairs(int share, Visit visit) const {
    const Index each = ceil_div(pairs_, shares_);
    for (Index i = share * each; i < lesser(pairs_, (share + 1) * each); ++i) {
      visit(i / keys_.heads, i % keys_.heads);
    }
  }

  void check_values() const {
    const float key_limit = largest_value(view_.keys.precision);
    const float value_limit = largest_value(view_.values.precision);
    std::atomic<bool> bad = false;
    executor_.run(shares_, [&](int share) {
      for_pairs(share, [&](Index token, Index head) {
        if (!is_within(row_at(keys_, token, head), keys_.dim, key_limit) ||
            !is_within(row_at(values_, token, head), values_.dim, value_limit)) {
          bad.store(true, std::memory_order_relaxed);
        }
      });
    });
    if (!bad.load(std::memory_order_relaxed)) return;
    refuse_values("keys", keys_, view_.keys.precision);
    refuse_values("values", values_, view_.values.precision);
  }

  static void encode(const StoreView& store, const Row& row, Index sequence, Index position,
                     Index head) {
    store.kernels->encode(store.geometry(), row, store.token_at(sequence, position, head));
  }

  const WritableCacheView& view_;
  const ConstRows& keys_;
  const ConstRows& values_;
  ExecutorRef executor_;
  Index pairs_ = 0;
  int shares_ = 1;
};

}  // namespace kvattn::detail::inline KVATTN_ABI

namespace kvattn::inline KVATTN_ABI {

/// Encodes [tokens][heads][dim] keys and values into a sequence, from position `first` on. The
/// lengths are the caller's to update. Throws ArgumentError, having written nothing.
inline void write(const WritableCacheView& view, Index sequence, Index first, const ConstRows& keys,
                  const ConstRows& values, detail::ExecutorRef executor = {}) {
  detail::check_view(view);
  if (view.keys.flaw != nullptr || view.values.flaw != nullptr) {
    const bool in_keys = view.keys.flaw != nullptr;
    detail::fail({"cannot write to the view; its ", in_keys ? "keys" : "values", " have ",
                  in_keys ? view.keys.flaw : view.values.flaw});
  }
  detail::check_sequence(sequence, view.keys.slots);
  detail::check_range("the number of tokens to write", keys.tokens, 0, view.keys.tokens);
  detail::check_range("first", first, 0, view.keys.tokens - keys.tokens);
  const detail::Destination destination{sequence, first, keys.tokens};
  detail::Writer(view, keys, values, keys.tokens, executor).write({&destination, 1});
}

}  // namespace kvattn::inline KVATTN_ABI
