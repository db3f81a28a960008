// Lets a file load under the hint that it was saved with, though that hint now gives other keys.
//
// The keys of an integer hint are by channel where a cache can have that, and otherwise f16. In
// files before version 3 they have groups. Such a layer is loaded into a cache of the file's own
// formats, and copied from there.
#pragma once

#include <kvattn/cache/dense_cache.hpp>
#include <kvattn/prompt/records.hpp>

namespace kvattn::detail::inline KVATTN_ABI {

/// A store that can be encoded and decoded, and compiles no other kernels.
template <FormatType T>
StoreSpec codec_spec(Index group, const Layout& layout) {
  return {{T::format.precision, group}, layout, find_kernels<*find_format(T::format), 0, 0>()};
}

/// The store for the keys of a `saved` layer, if one hint can have made both those and the cache's.
inline std::optional<StoreSpec> convertible_keys(const LayerRecord& saved, const CacheView& cache,
                                                 Index version) {
  const std::optional<Format> from = saved.keys.format();
  const bool shares_keys = cache.values.is_shared_with_keys();
  if (!from || cache.values.is_absent()) return {};
  const Layout layout = shares_keys ? Order<0, 2, 1, 3>::layout : Tiled::layout;
  const Format to = cache.keys.format();
  const Format halves{Precision::f16, cache.keys.dim()};
  const Format channels = U8<ByChannel>::format;
  const bool gave_way =
      to == halves && !shares_keys && cache.owner.paged && cache.keys.tokens < tile_tokens;
  if (*from == channels && gave_way) return codec_spec<U8<ByChannel>>(ByChannel, layout);
  if (*from == halves && to == channels) return codec_spec<F16>(WholeHead, layout);

  const Index group = from->group;
  if (version >= 3 || group < 1 || cache.keys.dim() % group != 0) return {};
  const bool is_hinted = to == channels || gave_way;
  if (from->precision == Precision::u8 && is_hinted) return codec_spec<U8<32>>(group, layout);
  if (from->precision == Precision::s8 && is_hinted) return codec_spec<S8<32>>(group, layout);
  if (from->precision == Precision::s4 && group % 2 == 0 &&
      (is_hinted || to == Format{Precision::u8, group})) {
    return codec_spec<S4<32>>(group, layout);
  }
  return {};
}

/// A cache of one sequence with those `keys`, and with the shape and the values of another.
inline AnyDenseCache staging_cache(const StoreSpec& keys, const CacheView& like) {
  const StoreSpec values =
      like.values.is_shared_with_keys()
          ? StoreSpec{keys.format, keys.layout, keys.kernels, true}
          : StoreSpec{like.values.format(), Tiled::layout, like.values.kernels};
  return {keys,
          values,
          {like.keys.heads, like.keys.dim(), like.values.dim()},
          {.capacity = 1, .huge_pages = false}};
}

}  // namespace kvattn::detail::inline KVATTN_ABI
