// The names of the compact formats.
#include <kvattn/kvattn.hpp>

#include <gtest/gtest.h>

#include <vector>

namespace {

TEST(Promised, CompactFormats) {
  using kvattn::Store;
  const kvattn::Shape shape{.heads = 1, .key_dim = 64};
  kvattn::DenseCache<Store<kvattn::Compact4>, Store<kvattn::Compact3>> cache(shape,
                                                                             {.capacity = 300});
  const std::vector<float> threes(64, 3);
  for (kvattn::Index done = 0, step = 0; done < 300; done += step) {
    step = cache.chunk_size(0, 300 - done);
    const kvattn::ConstRows tokens = kvattn::rows(threes.data(), step, 1, 64, {0, 0, 1});
    cache.append(0, tokens, tokens);
  }
  std::vector<float> output(64);
  attend(cache, 0, kvattn::rows(threes.data(), 1, 1, 64), kvattn::rows(output.data(), 1, 1, 64));
  EXPECT_NEAR(output[0], 3, 1.5);

  const auto config =
      kvattn::CacheConfig::parse("kv_cache_precision=compact3; key_cache_precision=compact4");
  EXPECT_EQ(config.resolve(shape).key_cache_precision, kvattn::Precision::compact4);
  EXPECT_EQ(config.resolve(shape).value_cache_precision, kvattn::Precision::compact3);
}

}  // namespace
