// How the library borrows the caller's threads. It starts none of its own.
#pragma once

#include <kvattn/core/error.hpp>

#include <concepts>
#include <type_traits>

#ifdef _OPENMP
#include <omp.h>
#include <kvattn/core/system/cgroup.hpp>

#include <cstdlib>
#endif

namespace kvattn::inline KVATTN_ABI {

/// What an executor runs: `task(i)` does the i-th share of the work. A task is cheap to copy, never
/// throws, and never waits for another share.
class Task {
 public:
  template <std::invocable<int> Function>
  explicit Task(const Function* function)
      : function_(function),
        call_([](const void* erased, int i) { (*static_cast<const Function*>(erased))(i); }) {}

  void operator()(int i) const noexcept { call_(function_, i); }

 private:
  const void* function_;
  void (*call_)(const void*, int);
};

/// A source of threads. `threads()` is how many shares it can run at once. `run(count, task)` calls
/// `task(i)` once for each i below count, on any threads and in any order, and returns when all
/// calls have returned.
template <class T>
concept Executor = requires(T& executor, int count, Task task) {
  { executor.threads() } -> std::convertible_to<int>;
  executor.run(count, task);
};

/// Runs everything on the calling thread.
struct Serial {
  static int threads() { return 1; }
  static void run(int count, Task task) {
    for (int i = 0; i < count; ++i) task(i);
  }
};

#ifdef _OPENMP
/// Runs on OpenMP's threads: `OpenMP{4}` on four, `OpenMP{}` on its default number. Unless
/// OMP_NUM_THREADS sets that, it is lowered to a container's CPU quota.
struct OpenMP {
  int count = default_count();

  static int default_count() {
    static const bool is_set = std::getenv("OMP_NUM_THREADS") != nullptr;
    return is_set ? omp_get_max_threads() : detail::os::within_cpu_quota(omp_get_max_threads());
  }

  int threads() const { return count; }
  void run(int shares, Task task) const {
    // Always the whole team: libgomp ends and restarts threads when a team's size changes.
#pragma omp parallel for num_threads(count) schedule(static, 1)
    for (int i = 0; i < shares; ++i) task(i);
  }
};
#else
struct [[deprecated("without -fopenmp, kvattn::OpenMP runs on one thread")]] OpenMP {
  int count = 1;

  int threads() const { return count; }
  static void run(int shares, Task task) { Serial::run(shares, task); }
};
#endif

}  // namespace kvattn::inline KVATTN_ABI

namespace kvattn::detail::inline KVATTN_ABI {

class ExecutorRef;

template <class E>
concept ErasableExecutor = !std::same_as<std::remove_cvref_t<E>, ExecutorRef> && Executor<E>;

/// A type-erased reference to an executor, so that the code that takes one is compiled once.
class ExecutorRef {
 public:
  ExecutorRef() = default;

  template <ErasableExecutor E>
  ExecutorRef(E&& executor)  // NOLINT(bugprone-forwarding-reference-overload): it is constrained
      : executor_(&executor),
        threads_(static_cast<int>(executor.threads())),
        run_([](const void* erased, int count, Task task) {
          static_cast<std::remove_reference_t<E>*>(const_cast<void*>(erased))->run(count, task);
        }) {
    check_range("the executor's thread count", threads_, 1);
  }

  int threads() const { return threads_; }

  /// Calls `function(i)` for each i below count; a single call stays on this thread.
  template <std::invocable<int> Function>
  void run(int count, const Function& function) const {
    if (count > 1) {
      run_(executor_, count, Task(&function));
    } else {
      function(0);
    }
  }

 private:
  const void* executor_ = nullptr;
  int threads_ = 1;
  void (*run_)(const void*, int, Task) = [](const void*, int n, Task task) {
    Serial::run(n, task);
  };
};

/// How many of `threads` to use so that each gets at least `least` of the `work`. At least 1.
inline int useful_threads(int threads, Index work, Index least) {
  return static_cast<int>(greater(1, lesser(threads, work / least)));
}

}  // namespace kvattn::detail::inline KVATTN_ABI
