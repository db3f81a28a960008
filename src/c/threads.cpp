#include "threads.hpp"

#ifndef _WIN32
#include <unistd.h>
#endif

#include <atomic>
#include <memory>

#include "../pool.hpp"
#include "pointers.hpp"
#include "status.hpp"

namespace kvattn::c {
namespace {

/// It differs in the child of a fork.
std::int64_t this_process() {
#ifdef _WIN32
  return 0;
#else
  return getpid();
#endif
}

int thread_count(std::int32_t count) {
  check_range("the count of threads", count, 1, 1024);
  return count;
}

/// What the engine's `run` is given. It counts the shares, as a callback in another language may
/// return early on an error of its own, and the outputs would then be silently wrong.
struct CountedWork {
  Task task;
  int shares;
  std::atomic<int> done = 0;

  static void call(void* work, std::int32_t share) {
    CountedWork& own = *static_cast<CountedWork*>(work);
    if (share < 0 || share >= own.shares) return;
    own.task(share);
    ++own.done;
  }
};

}  // namespace
}  // namespace kvattn::c

struct kvattn_threads {
  int count;
  kvattn_run run = nullptr;  // the engine's; without it, the pool works
  void* context = nullptr;
  std::int64_t process = kvattn::c::this_process();
  kvattn::programs::Pool pool = {};
};

namespace kvattn::c {

int Threads::threads() const { return handle_ == nullptr ? 1 : handle_->count; }

void Threads::run(int shares, Task task) const {
  if (handle_ == nullptr) return Serial::run(shares, task);
  if (handle_->run == nullptr) return handle_->pool.run(shares, task);
  CountedWork work{task, shares};
  handle_->run(handle_->context, shares, CountedWork::call, &work);
  if (const int done = work.done; done != shares) {
    fail({"the engine's `run` returned after ", done, " of ", shares,
          " shares; it must call the task once for each, from 0 on, and wait for all"});
  }
}

}  // namespace kvattn::c

namespace c = kvattn::c;

kvattn_status* kvattn_threads_new(std::int32_t count, kvattn_threads** threads) {
  return c::guarded([&] {
    kvattn_threads*& result = c::cleared("threads", threads);
    std::unique_ptr<kvattn_threads> own(new kvattn_threads{c::thread_count(count)});
    own->pool.start(count);
    result = own.release();
  });
}

kvattn_status* kvattn_threads_wrap(std::int32_t count, kvattn_run run, void* context,
                                   kvattn_threads** threads) {
  return c::guarded([&] {
    kvattn_threads*& result = c::cleared("threads", threads);
    result = new kvattn_threads{c::thread_count(count), c::needed("run", run), context};
  });
}

void kvattn_threads_free(kvattn_threads* threads) {
  if (threads == nullptr) return;
  // The child of a fork has none of the pool's threads to join, so it leaves the pool as it is.
  if (threads->run != nullptr || threads->process == c::this_process()) delete threads;
}
