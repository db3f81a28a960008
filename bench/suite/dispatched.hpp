// Attention in a file that is built as a dispatching binary is: for any CPU, with kernels that are
// chosen at run time. Only plain structs pass in and out, as the flags differ.
#pragma once

#include <kvattn/core/request.hpp>
#include <kvattn/kernel/descriptors.hpp>

#include <functional>
#include <span>
#include <string>

namespace kvattn::bench {

/// A dense cache of another build. Both sides of a comparison read its memory, because where the
/// system puts a cache can change the time by more than the kernels do.
struct LentCache {
  std::string config;
  Shape shape;
  Index capacity;
  std::span<const Index> lengths;
  detail::Planes keys;
  detail::Planes values;
};

using Attention =
    std::function<void(std::span<const Request>, const ConstRows& queries, const Rows& outputs)>;

Attention dispatched_attention(const LentCache& lent, int threads);

}  // namespace kvattn::bench
