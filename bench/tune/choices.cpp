#include "tune/choices.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <cctype>
#include <set>

namespace kvattn::bench {
namespace {

using detail::lower_without;
using detail::Side;

Format parse_format(const std::string& text, Side side, Index dim) {
  const std::size_t mark = text.find_first_of(":<");
  Format format{detail::parse_precision(text.substr(0, mark))};
  format.group = detail::default_group(format.precision, dim);
  if (mark != std::string::npos) {
    if (!detail::stated_group(format)) {
      throw ArgumentError(fmt::format("'{}' has a group size; only u8, s8, u4 and s4 do", text));
    }
    format.group = detail::parse_group(lower_without(text.substr(mark + 1), ">"));
  }
  detail::group_size(side == Side::keys ? "keys" : "values", format, side, dim);
  return format;
}

std::vector<Layout> named_layouts(const std::vector<std::string>& items) {
  std::vector<Layout> all = all_layouts();
  std::set<std::string> named;
  for (const std::string& item : items) {
    std::string rest = lower_without(item, ",; ");
    if (rest == "all") return all;
    const bool alone = rest.size() < 8;  // a mistake is then shown as it was typed
    if (alone) rest = lower_without(item, ";");
    do {
      std::size_t size = rest.starts_with("tiled") ? 5 : 4;
      if (alone) size = rest.size();
      named.insert(detail::to_text(detail::parse_layout(rest.substr(0, size))));
      rest.erase(0, size);
    } while (!rest.empty());
  }
  std::erase_if(all,
                [&](const Layout& layout) { return !named.contains(detail::to_text(layout)); });
  return all;
}

/// Index keys take the keys' part of an item, or f16 in place of what they cannot be.
FormatPair index_formats(const std::string& text, Index dim) {
  Format keys = parse_format(text.substr(0, text.find('/')), Side::keys, dim);
  if (keys.group == ByChannel || is_compact(keys)) keys = F16::format;
  return {keys, keys};
}

}  // namespace

FormatPair parse_format_pair(const std::string& item, const Attention& attention) {
  const std::string text = lower_without(item, " ");
  if (attention.is_indexer()) return index_formats(text, attention.shape.key_dim);
  const std::size_t slash = text.find('/');
  const std::string values = slash == std::string::npos ? text : text.substr(slash + 1);
  const Shape& shape = attention.shape;
  const Index value_dim = attention.latent ? shape.key_dim : shape.value_dim;
  if (text.find_first_of("/:<") == std::string::npos && !attention.latent) {
    const CacheConfig hint{.kv_cache_precision = detail::parse_precision(text)};
    const auto stores = detail::choose_stores(hint, {}, shape, detail::Tails::possible);
    return {stores.keys.format, stores.values.format};
  }
  FormatPair pair{parse_format(text.substr(0, slash), Side::keys, shape.key_dim),
                  parse_format(values, Side::values, value_dim)};
  if (attention.latent && is_compact(pair.keys)) {
    detail::refuse_sharing(detail::format_info(pair.keys));
  }
  if (attention.latent && (pair.keys.group == ByChannel ||
                           detail::to_text(pair.keys) != detail::to_text(pair.values))) {
    throw ArgumentError(fmt::format(
        "--formats has '{}'; with MLA, keys and values share one format, which is not by channel",
        item));
  }
  if (pair.values.group == ByChannel) {
    if (slash != std::string::npos) detail::refuse_as_values();
    pair.values.group = detail::default_group(pair.values.precision, value_dim);
  }
  return pair;
}

std::vector<Layout> parse_layouts(const std::vector<std::string>& items,
                                  const Attention& attention) {
  std::vector<Layout> layouts = named_layouts(items);
  std::erase_if(layouts, [&](const Layout& layout) {
    return attention.latent && !detail::is_dim_innermost(layout);
  });
  if (layouts.empty()) {
    throw ArgumentError("with MLA, --layouts needs an order that ends in 3, such as 0,2,1,3");
  }
  std::stable_partition(layouts.begin(), layouts.end(),
                        [&](const Layout& layout) { return layout == default_layout(attention); });
  return layouts;
}

FormatPair in_packed_arrays(FormatPair formats) {
  if (formats.keys.group == ByChannel) {
    formats.keys = detail::protected_keys(detail::Tails::impossible);
  }
  return formats;
}

Layout default_layout(const Attention& attention) {
  const Sparsity& sparsity = attention.sparsity;
  const bool reads_single_keys = sparsity.is_selected() && sparsity.block < detail::block_tokens;
  return attention.latent || reads_single_keys ? Order<0, 2, 1, 3>::layout : Tiled::layout;
}

const char* prefetch_name(Prefetch choice) {
  switch (choice) {
    case Prefetch::l1: return "l1";
    case Prefetch::l2: return "l2";
    case Prefetch::none: return "none";
    case Prefetch::automatic: break;
  }
  return "automatic";
}

std::string format_name(const FormatPair& formats) {
  const std::string keys = detail::to_text(formats.keys);
  const std::string values = detail::to_text(formats.values);
  return keys == values ? keys : keys + "/" + values;
}

std::string format_name(const CacheChoice& choice) { return format_name(formats_of(choice)); }

std::string to_code(const StoreChoice& store) {
  if (store.is_absent) return "kvattn::NoValues";
  if (store.shared) return "kvattn::SharedWithKeys";
  std::string format = detail::format_info(store.format).name;
  const std::size_t capitals = is_compact(store.format) ? 1 : format.size();
  for (char& c : std::span(format).first(capitals)) c = static_cast<char>(std::toupper(c));
  if (detail::stated_group(store.format)) {
    const Index group = store.format.group;
    const char* const name = group == WholeHead ? "<kvattn::WholeHead>" : "<kvattn::ByChannel>";
    format += group < 0 ? name : fmt::format("<{}>", group);
  }
  const std::string layout =
      store.layout.tiled ? "Tiled" : fmt::format("Order<{}>", fmt::join(store.layout.order, ", "));
  return fmt::format("kvattn::Store<kvattn::{}, kvattn::{}>", format, layout);
}

std::string to_code(const CacheChoice& choice, const std::string& prefix) {
  const std::string keys = fmt::format("using {}Keys = {};\n", prefix, to_code(choice.keys));
  if (choice.values.is_absent && choice.packed) {
    return keys + "// The view's values are kvattn::no_values(keys).\n";
  }
  if (choice.values.shared && choice.packed) {
    return keys + "// The view's values are kvattn::shared_with_keys(keys, value_dim).\n";
  }
  return keys + fmt::format("using {}Values = {};\n", prefix, to_code(choice.values));
}

std::string to_config_text(const CacheChoice& choice) {
  return to_config(choice.keys, choice.values).to_string();
}

}  // namespace kvattn::bench
