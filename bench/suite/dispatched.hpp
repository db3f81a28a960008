// A cache in a file that is built as a dispatching binary is: for any CPU, with kernels that are
// chosen at run time. Only plain structs pass in and out, as the flags differ.
#pragma once

#include <kvattn/core/request.hpp>

#include <functional>
#include <span>
#include <string>

namespace kvattn::bench {

struct DispatchedCache {
  std::function<void(Index sequence, const ConstRows& keys, const ConstRows& values)> append;
  std::function<void(std::span<const Request>, const ConstRows& queries, const Rows& outputs)>
      attend;
};

DispatchedCache make_dispatched_cache(const std::string& config, const Shape& shape,
                                      Index sequences, Index capacity, int threads);

}  // namespace kvattn::bench
