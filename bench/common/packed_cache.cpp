#include "common/packed_cache.hpp"

#include <kvattn/view/external.hpp>

namespace kvattn::bench {
namespace {

/// Allocates the codes, scales and offsets one after another. `extents` are by axis.
detail::WritableStoreView pack(const StoreChoice& store, const Axes& extents,
                               detail::Memory& memory) {
  const detail::Packing format = detail::format_info(store.format).packing;
  const Index dim = extents[detail::dim_axis];
  const Index values = extents[0] * extents[1] * extents[2] * dim;
  const Index code_bytes = detail::round_up(values * format.bits / 8, detail::cache_line);
  const Index scale_bytes =
      values / detail::group_size("heads", store.format, detail::Side::keys, dim) * 2;
  memory = detail::Memory(code_bytes + 2 * scale_bytes, detail::Paging::huge);

  Scales scales;
  if (format.scale_planes > 0) scales.scales = memory.data() + code_bytes;
  if (format.scale_planes > 1) scales.offsets = memory.data() + code_bytes + scale_bytes;
  Axes lengths{};
  for (std::size_t i = 0; i < 4; ++i) lengths[i] = extents[store.layout.order[i]];
  return detail::view_external(store.format, store.spec().kernels, store.layout, memory.data(),
                               lengths, {}, scales);
}

}  // namespace

PackedCache::PackedCache(const StoreChoice& keys, const StoreChoice& values, const Shape& shape,
                         const DenseSize& size) {
  lengths_.zero(size.sequences);
  const detail::WritableStoreView key_view =
      pack(keys, {size.sequences, size.capacity, shape.heads, shape.key_dim}, keys_);
  const auto value_view = [&] {
    if (values.is_absent) return no_values(key_view);
    if (values.shared) return shared_with_keys(key_view, shape.value_dim);
    return pack(values, {size.sequences, size.capacity, shape.heads, shape.value_dim}, values_);
  };
  view_ = {key_view, value_view(), lengths_.span()};
}

void PackedCache::append(detail::Batch batch, const ConstRows& keys, const ConstRows& values,
                         detail::ExecutorRef executor) {
  for (const Request& request : batch) lengths_[request.sequence] += request.queries;
  write(view_, batch, keys, values, executor);
}

}  // namespace kvattn::bench
