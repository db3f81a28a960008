#include "shared_cache.hpp"

#include <algorithm>
#include <utility>

namespace kvattn::python {
namespace {

/// Each call holds this lock shared, and a fork holds it alone. Python's other fork hooks run
/// meanwhile and may make calls, so the forking thread's calls skip it.
FairLock* calls_under_way = nullptr;
thread_local bool is_forking = false;

}  // namespace

// These are Python's hooks, not pthread_atfork's. Those of an OpenMP runtime could run first, and
// take locks that the calls need in order to end.
void guard_forks() {
  const auto before = [] {
    const WithoutGil released;
    calls_under_way->lock(Access::write);
    is_forking = true;
  };
  const auto in_parent = [] {
    if (std::exchange(is_forking, false)) calls_under_way->unlock(Access::write);
  };
  const auto in_child = [] {
    is_forking = false;
    calls_under_way = new FairLock;  // the old one has waiting threads, which the child lacks
  };
  calls_under_way = new FairLock;
  at_fork(before, in_parent, in_child);
}

Locks::Locks(std::vector<Use> uses) : held_(std::move(uses)) {
  std::erase_if(held_, [](const Use& use) { return use.cache == nullptr; });
  // Of a cache's uses, one that writes comes first, and is kept.
  std::sort(held_.begin(), held_.end(), [](const Use& a, const Use& b) {
    return a.cache == b.cache ? a.access > b.access : std::less()(a.cache, b.cache);
  });
  const auto same_cache = [](const Use& a, const Use& b) { return a.cache == b.cache; };
  held_.erase(std::unique(held_.begin(), held_.end(), same_cache), held_.end());
  if (!is_forking) calls_under_way->lock(Access::read);
  for (const auto& [cache, access] : held_) cache->lock_.lock(access);
}

Locks::~Locks() {
  for (const auto& [cache, access] : held_) cache->lock_.unlock(access);
  if (!is_forking) calls_under_way->unlock(Access::read);
}

}  // namespace kvattn::python
