// A cache's formats and layouts as settings, and which of them takes precedence.
#pragma once

#include <kvattn/core/request.hpp>
#include <kvattn/format/format_text.hpp>
#include <kvattn/layout/layout_text.hpp>
#include <kvattn/view/placed_store.hpp>
#include <kvattn/view/shared_with_keys.hpp>

#include <iosfwd>
#include <optional>

namespace kvattn::inline KVATTN_ABI {

/// A cache's formats and layouts, chosen at run time. Every setting is optional. The `key_` and
/// `value_` settings override the `kv_` ones, which are hints for both. The default is f16 and
/// `Tiled`.
struct CacheConfig {
  /// The hints u8, s8, u4 and s4 name the values' format. Keys may be biased, so they get u8 by
  /// channel, or f16 where that cannot be had, unless a `key_` setting says otherwise. With only
  /// `key_cache_group_size` set, they get u8 in those groups, or s8 under the hint s8. MLA's keys
  /// and an indexer's get those precisions too, in the default groups.
  std::optional<Precision> kv_cache_precision = {};
  std::optional<Precision> key_cache_precision = {};
  std::optional<Precision> value_cache_precision = {};
  /// The quantization group size: a divisor of the head size, `WholeHead` or, for u8 and u4 keys,
  /// `ByChannel`. Defaults to the first of 32, 16 and the whole head that fits. The compact formats
  /// take none. It is an error if no setting names a precision, and the default has no groups.
  std::optional<Index> key_cache_group_size = {};
  std::optional<Index> value_cache_group_size = {};
  /// `Tiled{}`, or an order such as `Order<0, 2, 1, 3>{}`. The compact formats need `Tiled`: with
  /// them, an order is an error, unless it is a model's default, which gives way.
  std::optional<detail::Layout> kv_cache_layout = {};
  std::optional<detail::Layout> key_cache_layout = {};
  std::optional<detail::Layout> value_cache_layout = {};
  /// True means `SharedWithKeys`. The keys' layout then defaults to 0,2,1,3, and the `value_`
  /// settings must be left out.
  std::optional<bool> values_shared_with_keys = {};
  /// True means `NoValues`, for an indexer's keys. The `value_` settings must be left out.
  std::optional<bool> no_values = {};

  /// Parses `name=value` or `name: value` settings, separated by commas, semicolons, spaces or line
  /// ends. The names are those of the fields; a precision alone is the hint. `#` starts a comment.
  /// Case, spaces, quotes and a byte order mark do not matter. Spellings such as fp16, float16,
  /// torch.bfloat16, uint8 and int8 (s8) are accepted, and so are ggml's q8_0, q4_0 and q4_1 (s8,
  /// s4 and u4). Throws ArgumentError, as for an unknown name or one with two different values.
  static CacheConfig parse(std::string_view text);

  /// The settings that are present, in the form that `parse` reads.
  std::string to_string() const;

  /// Returns the explicit key and value settings that a cache of this shape gets, with these
  /// settings overriding `model_defaults`. A group size that does not fit the shape is an
  /// ArgumentError if it comes from these settings, and is adjusted if it comes from the model's.
  /// A hint that chose by-channel keys is kept, so that they can still give way in small pages.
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
  visit("no_values", config.no_values);
}

/// One config's settings for keys, or for values, with its `kv_` hints applied.
struct SideSettings {
  std::optional<Precision> precision;
  std::optional<Index> group;
  std::optional<Layout> layout;
  std::optional<Index> wanted_group;  // `group`, or else the size that a hint implies

  SideSettings(const CacheConfig& config, Side side)
      : precision(side == Side::keys ? config.key_cache_precision : config.value_cache_precision),
        group(side == Side::keys ? config.key_cache_group_size : config.value_cache_group_size),
        layout(side == Side::keys ? config.key_cache_layout : config.value_cache_layout),
        wanted_group(group) {
    if (!layout) layout = config.kv_cache_layout;
    if (!config.kv_cache_precision) return;
    const Hint& hint = format_info({*config.kv_cache_precision}).hint;
    const Precision keys =
        group == ByChannel && hint.keys == Precision::s8 ? Precision::u8 : hint.keys;
    if (!precision) precision = side == Side::keys ? keys : config.kv_cache_precision;
    if (!group && hint.group != 0) wanted_group = hint.group;
  }
};

/// Whether a cache can keep each sequence's latest tokens in f16, as by-channel keys need.
enum class Tails { possible, impossible };

/// What a hint of per-token integers gives the keys. One scale for many dims of a token fails on
/// keys with a large bias in a few dims, as Qwen2.5 has; these two formats do not. On the biased
/// keys of the test KnownFaults.AHintHoldsOnBiasedKeys, attention's relative error is 0.016 by
/// channel, 0.015 in f16, and 0.23 in u8 with groups of 32.
constexpr Format protected_keys(Tails tails) {
  return tails == Tails::possible ? Format{Precision::u8, ByChannel} : Format{Precision::f16};
}

/// The hint that gives the keys `protected_keys`, if there is one: no setting of its own rank or a
/// higher one says otherwise. Two settings that only spell out its choice count as the hint.
inline std::optional<Precision> protecting_hint(const CacheConfig& config,
                                                const CacheConfig& model) {
  for (const CacheConfig* const each : {&config, &model}) {
    const auto hint = each->kv_cache_precision;
    const auto precision = each->key_cache_precision;
    const auto group = each->key_cache_group_size;
    if (!hint && !precision && !group) continue;
    if (!hint || format_info({*hint}).coding != Coding::by_token) return {};
    const bool spelled_out =
        precision && group && Format{*precision, *group} == protected_keys(Tails::possible);
    return spelled_out || (!precision && !group) ? hint : std::nullopt;
  }
  return {};
}

/// The format that the settings name for one side, the user's before the model's.
inline Format named_format(const SideSettings& own, const SideSettings& model, Side side,
                           Index dim) {
  const Precision precision = own.precision.value_or(model.precision.value_or(Precision::f16));
  const Index group = own.wanted_group.value_or(model.wanted_group.value_or(0));
  const Format format = choose_format(side, precision, dim, group, own.group.has_value());
  if (own.group && !stated_group(format) && (!own.precision || group == ByChannel)) {
    const char* const name = side == Side::keys ? "key" : "value";
    fail({name, "_cache_group_size is ", group_text(group), ", but the ", name, "s are ",
          format_info(format).name, ", which has no groups; set ", name,
          "_cache_precision to u8 or u4, or leave it out"});
  }
  return format;
}

/// The user's layout for one side, or else the model's, or else the `usual` one.
inline StoreSpec store_of(Format format, const SideSettings& own, const SideSettings& model,
                          const Layout& usual) {
  const FormatInfo& info = format_info(format);
  const Layout layout =
      own.layout.value_or(info.is_compact() ? Tiled::layout : model.layout.value_or(usual));
  check_layout(info, layout);
  return {format, layout, nullptr};
}

inline StoreSpec choose_store(const CacheConfig& config, const CacheConfig& model_defaults,
                              Side side, Index dim, Tails tails) {
  const SideSettings own(config, side);
  const SideSettings model(model_defaults, side);
  const Format format = side == Side::keys && protecting_hint(config, model_defaults)
                            ? protected_keys(tails)
                            : named_format(own, model, side, dim);
  return store_of(format, own, model, Tiled{});
}

/// For MLA's keys or an indexer's, which are normalized and have no values beside them. A hint
/// gives them a scale for each token.
inline StoreSpec choose_lone_store(CacheConfig config, CacheConfig model_defaults, Index dim,
                                   const Layout& usual) {
  for (CacheConfig* const each : {&config, &model_defaults}) {
    if (!protecting_hint(*each, {})) continue;
    each->key_cache_precision.reset();
    each->key_cache_group_size.reset();
  }
  const SideSettings own(config, Side::keys);
  const SideSettings model(model_defaults, Side::keys);
  return store_of(named_format(own, model, Side::keys, dim), own, model, usual);
}

/// The stores that a config selects for a shape. Their kernels are null; size queries need none.
struct ConfiguredStores {
  StoreSpec keys;
  StoreSpec values;
};

inline ConfiguredStores choose_stores(const CacheConfig& config, const CacheConfig& model,
                                      const Shape& given, Tails tails) {
  const Shape shape = resolved(given);
  const bool shares =
      config.values_shared_with_keys.value_or(model.values_shared_with_keys.value_or(false));
  const bool has_none = config.no_values.value_or(model.no_values.value_or(false));
  if (!shares && !has_none) {
    return {choose_store(config, model, Side::keys, shape.key_dim, tails),
            choose_store(config, model, Side::values, shape.value_dim, tails)};
  }
  if (config.value_cache_precision || config.value_cache_group_size || config.value_cache_layout) {
    fail({shares ? "values_shared_with_keys" : "no_values",
          " is true; leave out the settings that start with value_cache"});
  }
  if (shares && has_none) fail({"values_shared_with_keys and no_values are both true; keep one"});
  if (has_none) {
    const StoreSpec keys = choose_lone_store(config, model, shape.key_dim, Tiled{});
    check_index_keys(*keys.info);
    return {keys, keys.absent()};
  }
  const StoreSpec keys = choose_lone_store(config, model, shape.key_dim, Order<0, 2, 1, 3>{});
  if (keys.info->exact.size() > 0) refuse_sharing(*keys.info);
  check_sharing(is_dim_innermost(keys.layout), shape.key_dim, shape.value_dim);
  return {keys, {keys.format, keys.layout, nullptr, true}};
}

inline CacheConfig to_config(const ConfiguredStores& stores) {
  CacheConfig config;
  const auto& [keys, values] = stores;
  config.key_cache_precision = keys.format.precision;
  config.key_cache_group_size = stated_group(keys.format);
  config.key_cache_layout = keys.layout;
  if (values.is_shared_with_keys) {
    (values.is_absent ? config.no_values : config.values_shared_with_keys) = true;
    return config;
  }
  config.value_cache_precision = values.format.precision;
  config.value_cache_group_size = stated_group(values.format);
  config.value_cache_layout = values.layout;
  return config;
}

inline CacheConfig resolve_config(const CacheConfig& config, const CacheConfig& model,
                                  const Shape& shape, Tails tails) {
  const ConfiguredStores stores = choose_stores(config, model, shape, tails);
  CacheConfig resolved = to_config(stores);
  if (stores.keys.info->by_channel()) resolved.kv_cache_precision = protecting_hint(config, model);
  return resolved;
}

}  // namespace kvattn::detail::inline KVATTN_ABI

namespace kvattn::inline KVATTN_ABI {

inline CacheConfig CacheConfig::resolve(const CacheConfig& model_defaults,
                                        const Shape& shape) const {
  return detail::resolve_config(*this, model_defaults, shape, detail::Tails::possible);
}

}  // namespace kvattn::inline KVATTN_ABI
