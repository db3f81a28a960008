#include "threads.hpp"

#include <memory>

#include "../pool.hpp"
#include "pointers.hpp"
#include "status.hpp"

struct kvattn_threads {
  int count;
  kvattn_run run = nullptr;  // the engine's; without it, the pool works
  void* context = nullptr;
  kvattn::programs::Pool pool = {};
};

namespace kvattn::c {
namespace {

int thread_count(std::int32_t count) {
  check_range("the count of threads", count, 1, 1024);
  return count;
}

}  // namespace

int Threads::threads() const { return handle_ == nullptr ? 1 : handle_->count; }

void Threads::run(int shares, Task task) const {
  if (handle_ == nullptr) return Serial::run(shares, task);
  if (handle_->run == nullptr) return handle_->pool.run(shares, task);
  const kvattn_task call = [](void* work, std::int32_t share) {
    (*static_cast<Task*>(work))(share);
  };
  handle_->run(handle_->context, shares, call, &task);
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

void kvattn_threads_free(kvattn_threads* threads) { delete threads; }
