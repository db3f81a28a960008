// Memory for the exact copies of tokens of one size. All layers share it, so that the copies of a
// whole prompt, which are needed only until its attention is done, exist only once.
#pragma once

#include <kvattn/core/memory.hpp>

#include <vector>

namespace kvattn::ggml {

class CopyPool {
 public:
  explicit CopyPool(Index copy_bytes) : copy_bytes_(copy_bytes) {}

  Index copy_bytes() const { return copy_bytes_; }
  Index size() const { return memory_.bytes() / copy_bytes_; }
  std::byte* at(std::int32_t copy) const { return memory_.data() + copy * copy_bytes_; }

  /// Makes room for `count` calls of `take`. All copies may move.
  void reserve(Index count);
  std::int32_t take();
  void give_back(std::int32_t copy) { free_.push_back(copy); }

 private:
  Index copy_bytes_;
  detail::Memory memory_;
  std::vector<std::int32_t> free_;
};

}  // namespace kvattn::ggml
