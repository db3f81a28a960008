// Caches of any format and layout. Their kernels are compiled in one file, once.
#pragma once

#include <kvattn/cache/make_cache.hpp>

#include <algorithm>
#include <random>
#include <string>
#include <vector>

#ifndef KVATTN_DISPATCH
extern template const kvattn::detail::Kernels* kvattn::detail::any_kernels<void>(
    kvattn::detail::Format);
#endif

namespace kvattn::bench {

using detail::Format;
using detail::Layout;

inline bool is_compact(Format format) { return detail::format_info(format).is_compact(); }

struct StoreChoice {
  Format format;
  Layout layout = Tiled::layout;
  bool shared = false;     // values within the keys, whose format and layout these are
  bool is_absent = false;  // no values at all, which counts as shared too

  /// For the values of index keys in this store.
  StoreChoice absent() const { return {format, layout, true, true}; }
  detail::StoreSpec spec() const {
    const detail::StoreSpec own{format, layout, detail::any_kernels<void>(format), shared};
    return is_absent ? own.absent() : own;
  }
  std::string name() const { return detail::to_text(format) + " " + detail::to_text(layout); }
};

inline CacheConfig to_config(const StoreChoice& keys, const StoreChoice& values) {
  return detail::to_config({keys.spec(), values.spec()});
}

inline AnyDenseCache make_cache(const StoreChoice& keys, const StoreChoice& values,
                                const Shape& shape, const DenseSize& size) {
  return make_dense_cache(to_config(keys, values), shape, size);
}

/// Makes an empty cache hand out its pages in random order, as one does that has long been in use.
inline void shuffle_free_pages(AnyPagedCache& cache) {
  const Shape& shape = cache.shape();
  const float zero = 0;
  const RowStrides repeated{0, 0, 0};
  const ConstRows values = cache.view().values.is_shared_with_keys()
                               ? ConstRows{}
                               : rows(&zero, 1, shape.heads, shape.value_dim, repeated);
  std::vector<Index> ids;
  for (Index id = 0; id < cache.pages(); ++id) {
    cache.create(ids.emplace_back(id));
    cache.append(id, rows(&zero, 1, shape.heads, shape.key_dim, repeated), values);
  }
  std::shuffle(ids.begin(), ids.end(), std::minstd_rand(static_cast<unsigned>(ids.size())));
  for (const Index id : ids) cache.release(id);
}

/// `Tiled`, then the 24 orders.
inline std::vector<Layout> all_layouts() {
  std::vector<Layout> layouts = {Tiled::layout};
  Layout plain = Order<0, 1, 2, 3>::layout;
  do {
    layouts.push_back(plain);
  } while (std::next_permutation(plain.order.begin(), plain.order.end()));
  return layouts;
}

}  // namespace kvattn::bench
