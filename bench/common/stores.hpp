// Caches of any format and layout. Their kernels are compiled in one file, once.
#pragma once

#include <kvattn/cache/dense_cache.hpp>
#include <kvattn/format/format_text.hpp>
#include <kvattn/layout/layout_text.hpp>

#include <string>

namespace kvattn::bench {

using detail::Format;
using detail::Layout;

struct StoreChoice {
  Format format;
  Layout layout = Tiled::layout;

  detail::StoreSpec spec() const;
  std::string name() const { return detail::to_text(format) + " " + detail::to_text(layout); }
};

inline AnyDenseCache make_cache(const StoreChoice& keys, const StoreChoice& values,
                                const Shape& shape, const DenseSize& size) {
  return {keys.spec(), values.spec(), shape, size};
}

}  // namespace kvattn::bench
