#include "tune/choices.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <cctype>
#include <charconv>
#include <map>
#include <set>

namespace kvattn::bench {
namespace {

std::string lower_without(std::string text, std::string_view dropped) {
  std::erase_if(text, [&](char c) { return dropped.find(c) != std::string_view::npos; });
  for (char& c : text) c = static_cast<char>(std::tolower(static_cast<unsigned char>(c)));
  return text;
}

Precision parse_precision(const std::string& name) {
  std::map<std::string, Precision> known = {{"fp32", Precision::f32},
                                            {"fp16", Precision::f16},
                                            {"int8", Precision::s8},
                                            {"int4", Precision::s4}};
  std::vector<std::string> names;
  for (const Precision precision : detail::all_precisions) {
    known[names.emplace_back(detail::traits(precision).name)] = precision;
  }
  if (known.contains(name)) return known[name];
  throw ArgumentError(
      fmt::format("there is no format '{}'; the formats are {}", name, fmt::join(names, ", ")));
}

Format parse_format(const std::string& text, const char* side, Index dim) {
  const std::size_t mark = text.find_first_of(":<");
  Format format{parse_precision(text.substr(0, mark))};
  format.group = detail::default_group(format.precision, dim);
  if (mark != std::string::npos) {
    const std::string group = lower_without(text.substr(mark + 1), ">");
    const char* const end = group.data() + group.size();
    if (!detail::traits(format.precision).scaled) {
      throw ArgumentError(fmt::format("'{}' has a group size; only integer formats do", text));
    }
    if (group == "head" || group == "wholehead") {
      format.group = WholeHead;
    } else if (const auto [stop, error] = std::from_chars(group.data(), end, format.group);
               error != std::errc{} || stop != end || format.group < 1) {
      throw ArgumentError(
          fmt::format("the group size in '{}' must be a positive number, or 'head'", text));
    }
  }
  detail::group_size(side, format, dim);
  return format;
}

std::string to_code(const StoreChoice& store) {
  std::string format = detail::traits(store.format.precision).name;
  for (char& c : format) c = static_cast<char>(std::toupper(c));
  if (detail::traits(store.format.precision).scaled) {
    const Index group = store.format.group;
    format += group == WholeHead ? "<kvattn::WholeHead>" : fmt::format("<{}>", group);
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
    const FormatPair pair{parse_format(text.substr(0, slash), "keys", shape.key_dim),
                          parse_format(values, "values", shape.value_dim)};
    if (seen.insert(format_name({{pair.keys}, {pair.values}})).second) pairs.push_back(pair);
  }
  return pairs;
}

std::vector<Layout> parse_layouts(const std::vector<std::string>& items) {
  std::vector<Layout> all = detail::all_layouts();
  const auto spelling = [](const Layout& layout) {
    return lower_without(detail::to_text(layout), ",");
  };
  std::set<std::string> named;
  for (const std::string& item : items) {
    std::string rest = lower_without(item, ",; ");
    if (rest == "all") return all;
    do {
      const auto next = std::ranges::find_if(
          all, [&](const Layout& layout) { return rest.starts_with(spelling(layout)); });
      if (next == all.end()) {
        throw ArgumentError(
            fmt::format("there is no layout '{}'; a layout is 'tiled', or the axes "
                        "0 to 3 in some order, like 0,2,3,1",
                        item));
      }
      rest.erase(0, named.insert(spelling(*next)).first->size());
    } while (!rest.empty());
  }
  std::erase_if(all, [&](const Layout& layout) { return !named.contains(spelling(layout)); });
  return all;
}

std::string format_name(const CacheChoice& choice) {
  const std::string keys = detail::to_text(choice.keys.format);
  const std::string values = detail::to_text(choice.values.format);
  return keys == values ? keys : keys + "/" + values;
}

std::string to_code(const CacheChoice& choice) {
  return fmt::format("using Keys = {};\nusing Values = {};\n", to_code(choice.keys),
                     to_code(choice.values));
}

}  // namespace kvattn::bench
