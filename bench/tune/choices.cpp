#include "tune/choices.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <cctype>
#include <set>

namespace kvattn::bench {
namespace {

using detail::lower_without;

Format parse_format(const std::string& text, const char* side, Index dim) {
  const std::size_t mark = text.find_first_of(":<");
  Format format{detail::parse_precision(text.substr(0, mark))};
  format.group = detail::default_group(format.precision, dim);
  if (mark != std::string::npos) {
    if (!detail::traits(format.precision).scaled) {
      throw ArgumentError(fmt::format("'{}' has a group size; only integer formats do", text));
    }
    format.group = detail::parse_group(lower_without(text.substr(mark + 1), ">"));
  }
  detail::group_size(side, format, dim);
  return format;
}

std::string to_code(const StoreChoice& store) {
  std::string format = detail::traits(store.format.precision).name;
  for (char& c : format) c = static_cast<char>(std::toupper(c));
  if (detail::traits(store.format.precision).scaled) {
    const Index group = store.format.group;
    const char* const name = group == WholeHead ? "<kvattn::WholeHead>" : "<kvattn::ByChannel>";
    format += group < 0 ? name : fmt::format("<{}>", group);
  }
  const std::string layout =
      store.layout.tiled ? "Tiled" : fmt::format("Order<{}>", fmt::join(store.layout.order, ", "));
  return fmt::format("kvattn::Store<kvattn::{}, kvattn::{}>", format, layout);
}

}  // namespace

std::vector<FormatPair> parse_formats(const std::vector<std::string>& items, const Shape& shape) {
  std::vector<FormatPair> pairs;
  std::set<std::string> seen;
  for (const std::string& item : items) {
    const std::string text = lower_without(item, " ");
    const std::size_t slash = text.find('/');
    const std::string values = slash == std::string::npos ? text : text.substr(slash + 1);
    FormatPair pair{parse_format(text.substr(0, slash), "keys", shape.key_dim),
                    parse_format(values, "values", shape.value_dim)};
    if (detail::is_by_channel(pair.values)) {
      if (slash != std::string::npos) detail::refuse_values_by_channel();
      pair.values.group = detail::default_group(pair.values.precision, shape.value_dim);
    }
    if (seen.insert(format_name({{pair.keys}, {pair.values}})).second) pairs.push_back(pair);
  }
  return pairs;
}

std::vector<Layout> parse_layouts(const std::vector<std::string>& items) {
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

std::string format_name(const CacheChoice& choice) {
  const std::string keys = detail::to_text(choice.keys.format);
  const std::string values = detail::to_text(choice.values.format);
  return keys == values ? keys : keys + "/" + values;
}

std::string to_code(const CacheChoice& choice, const std::string& prefix) {
  return fmt::format("using {0}Keys = {1};\nusing {0}Values = {2};\n", prefix, to_code(choice.keys),
                     to_code(choice.values));
}

std::string to_config_text(const CacheChoice& choice) {
  return to_config(choice.keys, choice.values).to_string();
}

}  // namespace kvattn::bench
