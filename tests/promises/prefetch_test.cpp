// The names that choose how attention prefetches.
#include <kvattn/kvattn.hpp>

#include <gtest/gtest.h>

namespace {

TEST(Promised, Prefetch) {
  using kvattn::Prefetch;
  EXPECT_EQ(kvattn::Options().prefetch, Prefetch::automatic);
  EXPECT_NE(kvattn::default_prefetch(), Prefetch::automatic);
  kvattn::DenseCache<kvattn::Store<kvattn::F32>> cache({.heads = 1, .key_dim = 1}, {.capacity = 1});
  const float three = 3;
  const kvattn::ConstRows row = kvattn::rows(&three, 1, 1, 1);
  cache.append(0, row, row);
  for (const Prefetch choice : {Prefetch::l1, Prefetch::l2, Prefetch::none}) {
    float output = 0;
    attend(cache, 0, row, kvattn::rows(&output, 1, 1, 1), {.prefetch = choice});
    EXPECT_FLOAT_EQ(output, 3);
  }
}

}  // namespace
