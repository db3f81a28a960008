// Caches from a run-time configuration.
//
// A file that makes a cache or a view with these compiles the kernels of every format, which takes
// about a minute. They are templates only so that other files do not pay that cost.
#pragma once

#include <kvattn/cache/config_text.hpp>
#include <kvattn/cache/dense_cache.hpp>
#include <kvattn/cache/page_pool.hpp>

namespace kvattn::detail::inline KVATTN_ABI {

/// A by-channel tile must lie within one page.
constexpr Tails tails_of(const PagedSize& size) {
  return size.page_size < tile_tokens ? Tails::impossible : Tails::possible;
}

template <class Deferred>
ConfiguredStores stores_with_kernels(const CacheConfig& config, const Shape& shape, Tails tails) {
  ConfiguredStores stores = choose_stores(config, {}, shape, tails);
  stores.keys.kernels = any_kernels<Deferred>(stores.keys.format);
  stores.values.kernels = any_kernels<Deferred>(stores.values.format);
  return stores;
}

}  // namespace kvattn::detail::inline KVATTN_ABI

namespace kvattn::inline KVATTN_ABI {

/// As `config.resolve(shape)`, for a paged cache: in pages under 64 tokens, a hint's keys are f16.
inline CacheConfig paged_cache_config(const CacheConfig& config, const Shape& shape,
                                      const PagedSize& size) {
  return detail::resolve_config(config, {}, shape, detail::tails_of(size));
}

/// Makes a cache with the stores that `config.resolve(shape)` or `paged_cache_config` names. It
/// gives the same bits as the `DenseCache` or `PagedCache` of those stores, and throws as `resolve`
/// and their constructors do.
template <class Deferred = void>
AnyDenseCache make_dense_cache(const CacheConfig& config, const Shape& shape,
                               const DenseSize& size) {
  const auto stores = detail::stores_with_kernels<Deferred>(config, shape, detail::Tails::possible);
  return {stores.keys, stores.values, shape, size};
}

template <class Deferred = void>
AnyPagedCache make_paged_cache(const CacheConfig& config, const Shape& shape,
                               const PagedSize& size) {
  const auto stores = detail::stores_with_kernels<Deferred>(config, shape, detail::tails_of(size));
  return {stores.keys, stores.values, shape, size};
}

/// What `bytes()` of those caches would be.
inline Index dense_cache_bytes(const CacheConfig& config, const Shape& shape,
                               const DenseSize& size) {
  const auto stores = detail::choose_stores(config, {}, shape, detail::Tails::possible);
  return detail::place_dense(stores.keys, stores.values, shape, size).bytes(size.sequences);
}

inline Index paged_cache_bytes(const CacheConfig& config, const Shape& shape,
                               const PagedSize& size) {
  const auto stores = detail::choose_stores(config, {}, shape, detail::tails_of(size));
  return detail::place_paged(stores.keys, stores.values, shape, size).bytes(size.sequences);
}

/// The forms of `page_bytes` and `paged_view` that take a config in place of store types. The
/// caller's pages have no room for by-channel keys' tails, so a hint's keys are f16.
inline PageBytes page_bytes(const CacheConfig& config, const Shape& shape, Index page_size) {
  const auto stores = detail::choose_stores(config, {}, shape, detail::Tails::impossible);
  return detail::bytes_of_page(stores.keys, stores.values, shape, page_size);
}

template <class Deferred = void>
WritableCacheView paged_view(const CacheConfig& config, const Shape& shape, const PagePool& pool) {
  const auto stores =
      detail::stores_with_kernels<Deferred>(config, shape, detail::Tails::impossible);
  return detail::view_pool(stores.keys, stores.values, shape, pool);
}

}  // namespace kvattn::inline KVATTN_ABI
