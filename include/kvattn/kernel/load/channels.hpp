// Loads the scales and offsets of by-channel keys. Each tile has its own, one for each dim.
#pragma once

#include <kvattn/kernel/load/cells.hpp>

namespace kvattn::detail::inline KVATTN_ABI {

/// The scales or the offsets of up to a vector of dims, one at a time.
KVATTN_NOINLINE inline Floats gather_channels(const Planes* blocks, Plane plane, Range dims) {
  std::byte halves[lanes * scale_bytes] = {};
  for (Index i = 0; i < lesser(lanes, dims.size()); ++i) {
    const ChannelPlace at = channel_place(dims.first + i);
    std::memcpy(halves + i * scale_bytes, blocks[at.block].*plane + at.offset, scale_bytes);
  }
  return load_halves(halves);
}

/// The scales and the offsets of a vector of dims. Lanes past the last dim hold something finite.
KVATTN_INLINE Scaling load_channels(const Planes* blocks, Range dims) {
  if ((dims.first & (lanes - 1)) != 0) {
    return {gather_channels(blocks, &Planes::scales, dims),
            gather_channels(blocks, &Planes::offsets, dims)};
  }
  const ChannelPlace at = channel_place(dims.first);
  return {load_halves(blocks[at.block].scales + at.offset),
          load_halves(blocks[at.block].offsets + at.offset)};
}

}  // namespace kvattn::detail::inline KVATTN_ABI
