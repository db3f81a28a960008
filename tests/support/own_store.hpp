// A store in the caller's memory, in which a read past the end faults.
#pragma once

#include "support/guarded.hpp"
#include "support/subjects.hpp"

namespace kvattn::tests {

/// Packed arrays for one store of two slots and two heads. Each ends at a guard page, and is NaN
/// until it is written.
struct OwnStore {
  Guarded codes;
  Guarded scales;
  Guarded offsets;
  detail::WritableStoreView view;

  OwnStore(const StoreChoice& store, Index tokens, Index dim)
      : codes(4 * tokens * dim * detail::stated(store.format.precision).bits / 8),
        scales(8 * tokens * dim / detail::group_size("", store.format, detail::Side::keys, dim)),
        offsets(8 * tokens * dim / detail::group_size("", store.format, detail::Side::keys, dim)) {
    const Axes by_axis = {2, tokens, 2, dim};
    Axes lengths{};
    for (std::size_t i = 0; i < 4; ++i) lengths[i] = by_axis[store.layout.order[i]];
    const detail::StatedFormat format = detail::stated(store.format.precision);
    view = {detail::view_external(
        store.format, store.spec().kernels, store.layout, codes.data(), lengths, {},
        {format.scaled() ? scales.data() : nullptr, format.offset ? offsets.data() : nullptr})};
  }
};

}  // namespace kvattn::tests
