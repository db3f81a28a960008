// What most tests work with: a `Subject` for any two stores, and plain threads.
#pragma once

#include <kvattn/testing/conformance.hpp>

#include <cmath>
#include <thread>
#include <vector>

#include "support/stores.hpp"

namespace kvattn::tests {

using detail::expect_refused;
using detail::expect_same_bits;
using detail::Random;
using detail::Subject;
using detail::Tensor;
using detail::to_size;
using detail::Tokens;

inline auto maker(const StoreChoice& keys, const StoreChoice& values) {
  return [=](const Shape& shape, Index sequences, Index capacity) {
    return make_cache(keys, values, shape, {sequences, capacity, /*huge_pages=*/false});
  };
}

/// Its sequences take their pages in no simple order.
inline auto paged_maker(const StoreChoice& keys, const StoreChoice& values, Index page_size) {
  return [=](const Shape& shape, Index sequences, Index capacity) {
    AnyPagedCache cache = make_paged_cache(to_config(keys, values), shape,
                                           detail::pages_for(sequences, capacity, page_size));
    bench::shuffle_free_pages(cache);
    return detail::with_sequences(std::move(cache), sequences);
  };
}

/// Dense if the page size is 0.
inline detail::CacheMaker any_maker(const StoreChoice& keys, const StoreChoice& values,
                                    Index page_size) {
  return page_size == 0 ? detail::erase_maker(maker(keys, values))
                        : detail::erase_maker(paged_maker(keys, values, page_size));
}

/// A token for each number, whose every dim is that number.
inline Tensor filled(const std::vector<float>& numbers, Index heads = 1) {
  Tensor tensor(std::ssize(numbers) / heads, heads, 32);
  for (std::size_t i = 0; i < tensor.data.size(); ++i) tensor.data[i] = numbers[i / 32];
  return tensor;
}

/// The relative L2 error.
inline double distance_of(const Tensor& some, const Tensor& right) {
  double errors = 0;
  double squares = 0;
  for (std::size_t i = 0; i < right.data.size(); ++i) {
    errors += std::pow(some.data[i] - right.data[i], 2);
    squares += std::pow(right.data[i], 2);
  }
  return std::sqrt(errors / squares);
}

/// What a cache or a view holds of some tokens.
inline Tokens stored(const CacheView& view, Index sequence, detail::Range range) {
  Tokens tokens{{range.size(), view.keys.heads, view.keys.geometry().dim},
                {range.size(), view.keys.heads, view.values.dim()}};
  read(view, sequence, range.first, tokens.keys, tokens.values);
  return tokens;
}

/// The same for all of a sequence.
template <class Cache>
Tokens stored(const Cache& cache, Index sequence) {
  return stored(cache.view(), sequence, {0, cache.length(sequence)});
}

template <class Cache>
void append(Cache& cache, Index sequence, const Tokens& tokens) {
  cache.append(sequence, tokens.keys, tokens.values);
}

inline StoreChoice random_store(Random& random, Index dim) {
  const std::vector<Layout> layouts = all_layouts();
  const Layout layout = layouts[to_size(random.between(0, 2) == 0 ? 0 : random.between(1, 24))];
  const std::vector<Precision> precisions = all_precisions();
  while (true) {
    const Precision precision = precisions[to_size(random.between(0, std::ssize(precisions) - 1))];
    const Index group = random.between(1, dim);
    if (dim % group == 0 && group % per_cell(precision) == 0) {
      return {{precision, group}, layout};
    }
  }
}

inline Subject make_subject(const StoreChoice& keys, const StoreChoice& values,
                            const testing::Layer& layer, detail::ExecutorRef executor = {}) {
  return {detail::erase_maker(maker(keys, values)), layer, executor};
}

/// Starts a thread for each share.
struct Threads {
  int count = 1;

  int threads() const { return count; }
  static void run(int shares, Task task) {
    std::vector<std::thread> running;
    running.reserve(to_size(shares));
    for (int i = 0; i < shares; ++i) running.emplace_back(task, i);
    for (std::thread& thread : running) thread.join();
  }
};

}  // namespace kvattn::tests
