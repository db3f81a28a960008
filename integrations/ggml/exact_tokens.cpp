#include "exact_tokens.hpp"

#include <algorithm>

namespace kvattn::ggml {

void ExactTokens::start_graph() {
  constexpr std::int64_t idle_steps = 64;  // more than a draft model takes in a row
  constexpr std::size_t most_layers = 256;
  const std::size_t layers = layers_.size();
  while (layers_.size() > most_layers ||
         (!layers_.empty() && layers_.front().last_step < step_ - idle_steps)) {
    layers_.pop_front();
  }
  if (layers_.size() == layers) return;
  pools_.remove_if([&](const CopyPool& pool) {
    return std::ranges::none_of(layers_, [&](const Used& used) {
      return ExactLayer::copy_bytes(used.layer.sides()) == pool.copy_bytes();
    });
  });
}

std::list<ExactTokens::Used>::iterator ExactTokens::find(const CacheSides& sides) {
  return std::ranges::find_if(layers_,
                              [&](const Used& used) { return used.layer.sides() == sides; });
}

ExactLayer* ExactTokens::to_read(const CacheSides& sides) {
  const auto used = find(sides);
  return used == layers_.end() ? nullptr : &used->layer;
}

ExactLayer& ExactTokens::to_write(const CacheSides& sides) {
  auto used = find(sides);
  if (used == layers_.end()) {
    const Index bytes = ExactLayer::copy_bytes(sides);
    auto pool = std::ranges::find(pools_, bytes, &CopyPool::copy_bytes);
    if (pool == pools_.end()) pool = pools_.emplace(pool, bytes);
    used = layers_.emplace(used, sides, *pool);
  }
  layers_.splice(layers_.end(), layers_, used);
  if (used->last_step == step_) ++step_;
  used->last_step = step_;
  return used->layer;
}

}  // namespace kvattn::ggml
