// The caches of all layers, in whatever formats a configuration names.
#include "model.hpp"

namespace engine {

Caches Model::new_caches(const kvattn::CacheConfig& config, Index capacity) const {
  Caches caches;
  for (Index layer = 0; layer < config_.layers; ++layer) {
    caches.push_back(kvattn::make_dense_cache(config, cache_shape(), {.capacity = capacity}));
  }
  return caches;
}

Index bytes_of(const Caches& caches) {
  Index bytes = 0;
  for (const kvattn::AnyDenseCache& cache : caches) bytes += cache.bytes();
  return bytes;
}

}  // namespace engine
