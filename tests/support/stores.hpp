// Lists of stores for tests to run through.
#pragma once

#include <span>
#include <string>
#include <vector>

#include "common/stores.hpp"

namespace kvattn::tests {

using bench::all_layouts;
using bench::Format;
using bench::Layout;
using bench::make_cache;
using bench::StoreChoice;
using bench::to_config;

/// One layout for each way in which a store is read.
inline constexpr Layout typical_layouts[] = {Tiled::layout, Order<0, 2, 1, 3>::layout,
                                             Order<0, 2, 3, 1>::layout, Order<1, 3, 0, 2>::layout};

/// Every precision, in each of the layouts.
inline std::vector<StoreChoice> stores(std::span<const Layout> layouts = typical_layouts,
                                       Index group = 32) {
  std::vector<StoreChoice> all;
  for (const Precision precision : detail::all_precisions) {
    for (const Layout& layout : layouts) all.push_back({{precision, group}, layout});
  }
  return all;
}

/// A store's name as GoogleTest accepts it.
inline std::string identifier(const StoreChoice& store) {
  std::string text = store.name();
  std::erase(text, ',');
  for (char& c : text) c = c == ' ' || c == ':' ? '_' : c;
  return text;
}

}  // namespace kvattn::tests
