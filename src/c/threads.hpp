// The C interface's threads, as an executor.
#pragma once

#include <kvattn/kvattn.h>
#include <kvattn/core/executor.hpp>

namespace kvattn::c {

class Threads {
 public:
  /// Null is the calling thread.
  explicit Threads(kvattn_threads* handle) : handle_(handle) {}

  int threads() const;
  void run(int shares, Task task) const;

 private:
  kvattn_threads* handle_;
};

}  // namespace kvattn::c
