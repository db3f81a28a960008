// What a `ModelCache` is told of each layer.
#pragma once

#include <kvattn/cache/make_cache.hpp>

namespace kvattn {

struct LayerOptions {
  /// For a sliding-window layer: how many of its last tokens a sequence needs. 0 keeps them all.
  Index window = 0;
  Index keep_first = 0;  // tokens at the start that a window never frees
  Index slack = 0;       // how many tokens can be cut in spite of a window, if more than 64
};

}  // namespace kvattn

namespace kvattn::detail::inline KVATTN_ABI {

/// The keys in a page. Pooled ones stand for more tokens than that.
inline constexpr Index model_page_size = tile_tokens;

/// A layer's index keys.
struct IndexSpec {
  PlacedLayer page;
  Index pool;

  IndexSpec(const ConfiguredStores& stores, Index key_dim, Index tokens)
      : page(stores.keys, stores.values, {1, key_dim}, 1, model_page_size), pool(tokens) {
    check_range("the pool of index keys", pool, 1, 65536);
  }
};

}  // namespace kvattn::detail::inline KVATTN_ABI

namespace kvattn::inline KVATTN_ABI {

/// Make one with `layer_spec`, `reader_spec` or `state_spec`.
struct LayerSpec {
  std::optional<detail::PlacedLayer> page = {};  // one page of it, if it stores keys
  detail::Retention retention = {};
  Index owner = -1;  // the layer whose keys it reads
  Index state_bytes = 0;
  std::optional<detail::IndexSpec> index = {};

  /// The same layer with an indexer's keys, each of which stands for a `pool` of tokens. Throws
  /// ArgumentError.
  template <detail::StoreType Keys>
  [[nodiscard]] LayerSpec with_index(Index key_dim, Index pool = 1) const {
    LayerSpec all = *this;
    all.index = {{Keys::key_spec(), detail::value_spec<Keys, NoValues>()}, key_dim, pool};
    return all;
  }

  /// The same with the keys that a config names, as if it had `no_values`.
  template <class Deferred = void>
  [[nodiscard]] LayerSpec with_index(CacheConfig config, Index key_dim, Index pool = 1) const {
    config.no_values = true;
    LayerSpec all = *this;
    all.index = {
        detail::stores_with_kernels<Deferred>(config, {1, key_dim}, detail::Tails::possible),
        key_dim, pool};
    return all;
  }
};

}  // namespace kvattn::inline KVATTN_ABI

namespace kvattn::detail::inline KVATTN_ABI {

inline LayerSpec make_layer_spec(const StoreSpec& keys, const StoreSpec& values, const Shape& shape,
                                 const LayerOptions& options) {
  if (values.is_absent) fail({"a model's layer must have values; for index keys, call with_index"});
  check_range("options.window", options.window, 0);
  check_range("options.keep_first", options.keep_first, 0);
  check_range("options.slack", options.slack, 0);
  return {PlacedLayer(keys, values, shape, 1, model_page_size),
          {options.window, options.keep_first, greater(options.slack, tile_tokens)}};
}

}  // namespace kvattn::detail::inline KVATTN_ABI

namespace kvattn::inline KVATTN_ABI {

/// A layer of attention. Throws ArgumentError for a shape that the formats cannot hold.
template <detail::StoreType Keys, detail::ValueStoreType Values = Keys>
LayerSpec layer_spec(const Shape& shape, const LayerOptions& options = {}) {
  return detail::make_layer_spec(Keys::key_spec(), detail::value_spec<Keys, Values>(), shape,
                                 options);
}

/// The same with the stores that `config.resolve(shape)` names. Like `make_paged_cache`, it
/// compiles the kernels of every format.
template <class Deferred = void>
LayerSpec layer_spec(const CacheConfig& config, const Shape& shape,
                     const LayerOptions& options = {}) {
  const auto stores = detail::stores_with_kernels<Deferred>(config, shape, detail::Tails::possible);
  return detail::make_layer_spec(stores.keys, stores.values, shape, options);
}

/// A layer that stores nothing, and attends to the keys and values of an earlier one.
inline LayerSpec reader_spec(Index owner) {
  detail::check_range("the owner of a reader", owner, 0);
  return {.owner = owner};
}

/// A recurrent layer, which has so many opaque bytes for each sequence.
inline LayerSpec state_spec(Index bytes) {
  detail::check_range("the bytes of a state", bytes, 1);
  return {.state_bytes = bytes};
}

}  // namespace kvattn::inline KVATTN_ABI
