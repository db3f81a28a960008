// A cache's formats and layouts as settings, and which of them takes precedence.
#pragma once

#include <kvattn/core/request.hpp>
#include <kvattn/format/format_text.hpp>
#include <kvattn/layout/layout_text.hpp>
#include <kvattn/view/placed_store.hpp>
#include <kvattn/view/shared.hpp>

#include <iosfwd>
#include <optional>

namespace kvattn::inline KVATTN_ABI {

/// Each setting may be left out. Those for keys or values override the `kv_` hints. With none at
/// all, a cache is f16 and `Tiled`.
struct CacheConfig {
  /// The hint u4 means u8 keys, u4 values and groups of 32, as keys suffer more from few bits.
  std::optional<Precision> kv_cache_precision = {};
  std::optional<Precision> key_cache_precision = {};
  std::optional<Precision> value_cache_precision = {};
  /// A divisor of the head size, `WholeHead` or, for u8 and u4 keys, `ByChannel`. Left out, it is
  /// 32, 16 or the head: what fits.
  std::optional<Index> key_cache_group_size = {};
  std::optional<Index> value_cache_group_size = {};
  /// `Tiled{}`, or an order such as `Order<0, 2, 1, 3>{}`.
  std::optional<detail::Layout> kv_cache_layout = {};
  std::optional<detail::Layout> key_cache_layout = {};
  std::optional<detail::Layout> value_cache_layout = {};
  /// As `SharedWithKeys`. The keys' layout then defaults to 0,2,1,3, and values have no settings.
  std::optional<bool> values_shared_with_keys = {};

  /// From `name=value` settings, with commas, semicolons or line ends between them. The names are
  /// those of the fields. Throws ArgumentError.
  static CacheConfig parse(std::string_view text);

  /// The settings that are not left out, as `parse` reads them.
  std::string to_string() const;

  /// Puts these settings over the model's, and spells out for keys and for values what a cache of
  /// this shape gets. A group size that does not fit is an ArgumentError if it is one of these
  /// settings, and is adjusted if it is the model's.
  CacheConfig resolve(const CacheConfig& model_defaults, const Shape& shape) const;
  CacheConfig resolve(const Shape& shape) const { return resolve({}, shape); }

  bool operator==(const CacheConfig&) const = default;

  template <class Traits>
  friend std::basic_ostream<char, Traits>& operator<<(std::basic_ostream<char, Traits>& stream,
                                                      const CacheConfig& config) {
    return stream << config.to_string();
  }
};

}  // namespace kvattn::inline KVATTN_ABI

namespace kvattn::detail::inline KVATTN_ABI {

/// Calls `visit(name, field)` for each setting of a `CacheConfig`.
template <class Config, class Visit>
void for_settings(Config& config, Visit visit) {
  visit("kv_cache_precision", config.kv_cache_precision);
  visit("key_cache_precision", config.key_cache_precision);
  visit("value_cache_precision", config.value_cache_precision);
  visit("key_cache_group_size", config.key_cache_group_size);
  visit("value_cache_group_size", config.value_cache_group_size);
  visit("kv_cache_layout", config.kv_cache_layout);
  visit("key_cache_layout", config.key_cache_layout);
  visit("value_cache_layout", config.value_cache_layout);
  visit("values_shared_with_keys", config.values_shared_with_keys);
}

/// What one config says of keys, or of values, with its hints applied.
struct SideSettings {
  std::optional<Precision> precision;
  std::optional<Index> group;
  std::optional<Layout> layout;
  std::optional<Index> wanted_group;  // that, or else the one that a hint implies

  SideSettings(const CacheConfig& config, Side side)
      : precision(side == Side::keys ? config.key_cache_precision : config.value_cache_precision),
        group(side == Side::keys ? config.key_cache_group_size : config.value_cache_group_size),
        layout(side == Side::keys ? config.key_cache_layout : config.value_cache_layout),
        wanted_group(group) {
    if (!layout) layout = config.kv_cache_layout;
    if (!config.kv_cache_precision) return;
    const Hint& hint = format_info({*config.kv_cache_precision}).hint;
    if (!precision) precision = side == Side::keys ? hint.keys : config.kv_cache_precision;
    if (!group && hint.group != 0) wanted_group = hint.group;
  }
};

inline StoreSpec choose_store(const CacheConfig& config, const CacheConfig& model_defaults,
                              Side side, Index dim, const Layout& usual) {
  const SideSettings own(config, side);
  const SideSettings model(model_defaults, side);
  const Precision precision = own.precision.value_or(model.precision.value_or(Precision::f16));
  const Index group = own.wanted_group.value_or(model.wanted_group.value_or(0));
  const Format format = choose_format(side, precision, dim, group, own.group.has_value());
  return {format, own.layout.value_or(model.layout.value_or(usual)), nullptr};
}

/// What a config comes to for a shape. The stores have no kernels yet, which will do for a size.
struct ConfiguredStores {
  StoreSpec keys;
  StoreSpec values;
};

inline ConfiguredStores choose_stores(const CacheConfig& config, const CacheConfig& model,
                                      const Shape& given) {
  const Shape shape = resolved(given);
  if (!config.values_shared_with_keys.value_or(model.values_shared_with_keys.value_or(false))) {
    return {choose_store(config, model, Side::keys, shape.key_dim, Tiled{}),
            choose_store(config, model, Side::values, shape.value_dim, Tiled{})};
  }
  if (config.value_cache_precision || config.value_cache_group_size || config.value_cache_layout) {
    fail({"values_shared_with_keys is true; leave out the settings that start with value_cache"});
  }
  const StoreSpec keys =
      choose_store(config, model, Side::keys, shape.key_dim, Order<0, 2, 1, 3>{});
  if (keys.info->exact.size() > 0) refuse_as_values();
  check_sharing(is_dim_innermost(keys.layout), shape.key_dim, shape.value_dim);
  return {keys, {keys.format, keys.layout, nullptr, true}};
}

inline CacheConfig to_config(const ConfiguredStores& stores) {
  CacheConfig config;
  const auto& [keys, values] = stores;
  config.key_cache_precision = keys.format.precision;
  config.key_cache_group_size = stated_group(keys.format);
  config.key_cache_layout = keys.layout;
  if (values.shared) {
    config.values_shared_with_keys = true;
    return config;
  }
  config.value_cache_precision = values.format.precision;
  config.value_cache_group_size = stated_group(values.format);
  config.value_cache_layout = values.layout;
  return config;
}

}  // namespace kvattn::detail::inline KVATTN_ABI

namespace kvattn::inline KVATTN_ABI {

inline CacheConfig CacheConfig::resolve(const CacheConfig& model_defaults,
                                        const Shape& shape) const {
  return to_config(detail::choose_stores(*this, model_defaults, shape));
}

}  // namespace kvattn::inline KVATTN_ABI
