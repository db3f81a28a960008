// Lists of stores for tests to run through.
#pragma once

#include <kvattn/testing/stated.hpp>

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

inline constexpr StoreChoice compact_stores[] = {{Compact4::format}, {Compact3::format}};

/// All but the compact ones, which take no group size and no order.
inline std::vector<Precision> all_precisions() {
  std::vector<Precision> all;
  for (const detail::StatedFormat& format : detail::stated_formats) {
    if (!format.compact) all.push_back(format.precision);
  }
  return all;
}

/// The codes in a byte, or 1 for a wider number.
inline Index per_cell(Precision precision) { return detail::stated(precision).bits == 4 ? 2 : 1; }

inline detail::Planes token_at(const detail::StoreView& store, Index slot, Index token,
                               Index head) {
  const detail::Planes block = store.block_at(slot, token / 16, head);
  return detail::token_in(store.geometry(), &block, token % 16);
}

/// Every precision, in each of the layouts.
inline std::vector<StoreChoice> stores(std::span<const Layout> layouts = typical_layouts,
                                       Index group = 32) {
  std::vector<StoreChoice> all;
  for (const Precision precision : all_precisions()) {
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
