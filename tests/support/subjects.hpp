// What most tests work with: a `Subject` for any two stores, and plain threads.
#pragma once

#include <kvattn/testing/conformance.hpp>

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
