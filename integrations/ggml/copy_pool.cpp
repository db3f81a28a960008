#include "copy_pool.hpp"

#include <algorithm>
#include <numeric>

namespace kvattn::ggml {

void CopyPool::reserve(Index count) {
  const Index lacking = count - std::ssize(free_);
  if (lacking <= 0) return;
  const Index old_size = size();
  const Index new_size = old_size + std::max(lacking, old_size / 4);
  free_.reserve(detail::to_size(new_size));
  detail::Memory larger(new_size * copy_bytes_, detail::Paging::small);
  constexpr Index piece = 1 << 20;  // so that little is resident twice
  for (Index at = 0; at < memory_.bytes(); at += piece) {
    std::copy_n(memory_.data() + at, std::min(piece, memory_.bytes() - at), larger.data() + at);
    if (at + piece <= memory_.bytes()) detail::Memory::discard(memory_.data() + at, piece);
  }
  memory_ = std::move(larger);
  // The new ones are taken last, and stay untouched until then.
  free_.insert(free_.begin(), detail::to_size(new_size - old_size), 0);
  std::iota(free_.rend() - (new_size - old_size), free_.rend(),
            static_cast<std::int32_t>(old_size));
}

std::int32_t CopyPool::take() {
  const std::int32_t copy = free_.back();
  free_.pop_back();
  return copy;
}

}  // namespace kvattn::ggml
