// The names for editing a cache, changing its room, draft trees and selected keys.
#include <kvattn/kvattn.hpp>

#include <gtest/gtest.h>

#include <vector>

namespace {

/// Sequence 0 gets keys of zero, and the values 0 to 9. Attention then gives their mean.
template <class Cache>
void use_editing(Cache& cache) {
  const float zeros[10] = {};
  const float numbers[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9};
  cache.append(0, kvattn::rows(zeros, 10, 1, 1), kvattn::rows(numbers, 10, 1, 1));
  const auto means = [&](const kvattn::Request& request) {
    std::vector<float> outputs(static_cast<std::size_t>(request.queries));
    attend(cache, {request}, kvattn::rows(zeros, request.queries, 1, 1),
           kvattn::rows(outputs.data(), request.queries, 1, 1));
    return outputs;
  };
  const kvattn::Index parents[] = {-1, 0, 0};
  EXPECT_FLOAT_EQ(means({.queries = 3, .parents = parents})[2], 37.0F / 9);
  const std::int32_t top[] = {4, -1, 0};
  const kvattn::Selection selection{.entries = top, .count = 3, .block = 2, .per_head = false};
  EXPECT_FLOAT_EQ(means({.queries = 1, .selection = selection})[0], 4.5);

  EXPECT_TRUE(cache.can_keep(0, 7, {7, 9}));
  cache.keep(0, 7, {7, 9});
  EXPECT_TRUE(cache.can_erase(0, 1, 7));
  cache.erase(0, 1, 7);
  cache.shrink();
  Cache copy = cache.clone();
  cache = std::move(copy);
  EXPECT_FLOAT_EQ(means({})[0], 16.0F / 3);
}

TEST(Promised, EditingAndRoom) {
  using Floats = kvattn::Store<kvattn::F32>;
  kvattn::DenseCache<Floats> dense({.heads = 1, .key_dim = 1}, {.capacity = 1});
  dense.grow(10);
  use_editing(dense);
  kvattn::AnyPagedCache paged =
      kvattn::PagedCache<Floats>({.heads = 1, .key_dim = 1}, {.pages = 1});
  paged.grow(2);
  paged.create(0);
  use_editing(paged);
  EXPECT_EQ(paged.pages_held(0), 1);
}

}  // namespace
