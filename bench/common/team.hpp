// The threads that the tuner and the benchmarks run on: OpenMP's, if the compiler has it.
#pragma once

#include <kvattn/core/executor.hpp>
#include <kvattn/core/system/cgroup.hpp>

#ifndef _OPENMP
#include "../../src/pool.hpp"
#endif

namespace kvattn::bench {

#ifdef _OPENMP
using Team = OpenMP;
#else
struct Team {
  int count = detail::os::within_cpu_quota(
      static_cast<int>(detail::greater(1, std::thread::hardware_concurrency())));

  int threads() const { return count; }
  static void run(int shares, Task task) {
    static auto* const pool = new programs::Pool;
    pool->run(shares, task);
  }
};
#endif

}  // namespace kvattn::bench
