// What a codec encodes in one call, if its format does not wait for a whole tile.
#pragma once

#include <kvattn/core/planes.hpp>
#include <kvattn/core/rows.hpp>

namespace kvattn::detail {

/// Successive heads of one token: where the first comes from and where it goes, and the bytes from
/// each head to the next.
struct TokenHeads {
  Row from;
  Planes to;
  Index count = 1;
  Index from_stride = 0;
  Index code_stride = 0;
  Index scale_stride = 0;

  KVATTN_INLINE Row row(Index head) const {
    return {from.data + head * from_stride, from.precision, from.stride};
  }
};

}  // namespace kvattn::detail
