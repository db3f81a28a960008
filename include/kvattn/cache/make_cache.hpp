// Caches from a run-time configuration.
//
// A file that calls one of these compiles the kernels of every format, which takes about a minute.
// They are templates only so that a file which does not, does not.
#pragma once

#include <kvattn/cache/config_text.hpp>
#include <kvattn/cache/dense_cache.hpp>
#include <kvattn/cache/page_pool.hpp>

namespace kvattn::detail::inline KVATTN_ABI {

struct ConfiguredStores {
  StoreSpec keys;
  StoreSpec values;

  /// Without kernels, which will do for a size.
  ConfiguredStores(const CacheConfig& config, const Shape& shape)
      : keys(choose_store(config, {}, Side::keys, resolved(shape).key_dim)),
        values(choose_store(config, {}, Side::values, resolved(shape).value_dim)) {}

  template <class Deferred>
  ConfiguredStores with_kernels() {
    keys.kernels = any_kernels<Deferred>(keys.format.precision);
    values.kernels = any_kernels<Deferred>(values.format.precision);
    return *this;
  }
};

}  // namespace kvattn::detail::inline KVATTN_ABI

namespace kvattn::inline KVATTN_ABI {

/// A cache with the stores that `config.resolve(shape)` names, and the same bits as its typed twin.
/// Throws as `resolve` and that twin's constructor do.
template <class Deferred = void>
AnyDenseCache make_dense_cache(const CacheConfig& config, const Shape& shape,
                               const DenseSize& size) {
  const auto stores = detail::ConfiguredStores(config, shape).with_kernels<Deferred>();
  return {stores.keys, stores.values, shape, size};
}

template <class Deferred = void>
AnyPagedCache make_paged_cache(const CacheConfig& config, const Shape& shape,
                               const PagedSize& size) {
  const auto stores = detail::ConfiguredStores(config, shape).with_kernels<Deferred>();
  return {stores.keys, stores.values, shape, size};
}

/// What `bytes()` of those caches would be.
inline Index dense_cache_bytes(const CacheConfig& config, const Shape& shape,
                               const DenseSize& size) {
  const detail::ConfiguredStores stores(config, shape);
  return detail::place_dense(stores.keys, stores.values, shape, size).bytes();
}

inline Index paged_cache_bytes(const CacheConfig& config, const Shape& shape,
                               const PagedSize& size) {
  const detail::ConfiguredStores stores(config, shape);
  return detail::place_paged(stores.keys, stores.values, shape, size).bytes();
}

/// As the typed `page_bytes` and `paged_view`.
inline PageBytes page_bytes(const CacheConfig& config, const Shape& shape, Index page_size) {
  const detail::ConfiguredStores stores(config, shape);
  return detail::bytes_of_page(stores.keys, stores.values, shape, page_size);
}

template <class Deferred = void>
WritableCacheView paged_view(const CacheConfig& config, const Shape& shape, const PagePool& pool) {
  const auto stores = detail::ConfiguredStores(config, shape).with_kernels<Deferred>();
  return detail::view_pool(stores.keys, stores.values, shape, pool);
}

}  // namespace kvattn::inline KVATTN_ABI
