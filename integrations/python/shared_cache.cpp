#include "shared_cache.hpp"

#include <algorithm>

namespace kvattn::python {

Locks::Locks(std::vector<Use> uses) : held_(std::move(uses)) {
  std::erase_if(held_, [](const Use& use) { return use.cache == nullptr; });
  // Of a cache's uses, one that writes comes first, and is kept.
  std::sort(held_.begin(), held_.end(), [](const Use& a, const Use& b) {
    return a.cache == b.cache ? a.access > b.access : std::less()(a.cache, b.cache);
  });
  const auto same_cache = [](const Use& a, const Use& b) { return a.cache == b.cache; };
  held_.erase(std::unique(held_.begin(), held_.end(), same_cache), held_.end());
  for (const auto& [cache, access] : held_) {
    const std::scoped_lock turn(cache->turnstile_);
    access == Access::write ? cache->mutex_.lock() : cache->mutex_.lock_shared();
  }
}

Locks::~Locks() {
  for (const auto& [cache, access] : held_) {
    access == Access::write ? cache->mutex_.unlock() : cache->mutex_.unlock_shared();
  }
}

}  // namespace kvattn::python
