#include "suite/dispatched.hpp"

#include <kvattn/kvattn.hpp>

#include <memory>

namespace kvattn::bench {

DispatchedCache make_dispatched_cache(const std::string& config, const Shape& shape,
                                      Index sequences, Index capacity, int threads) {
  const auto cache = std::make_shared<AnyDenseCache>(
      make_dense_cache(CacheConfig::parse(config), shape, {sequences, capacity}));
  return {[=](Index sequence, const ConstRows& keys, const ConstRows& values) {
            cache->append(sequence, keys, values);
          },
          [=](std::span<const Request> batch, const ConstRows& queries, const Rows& outputs) {
            attend(*cache, batch, queries, outputs, OpenMP{threads});
          }};
}

}  // namespace kvattn::bench
