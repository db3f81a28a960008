// Counts the test program's allocations, and makes chosen ones fail.
#pragma once

#include <gtest/gtest.h>

#include <kvattn/core/error.hpp>

#include <exception>

/// Calls of any `operator new`, on any thread, so far.
long allocation_count();

enum class Shortage { once, from_then_on };

/// While it lives, `spared` allocations succeed, and then the next one fails, or all do.
class FailingAllocations {
 public:
  FailingAllocations(long spared, Shortage shortage);
  FailingAllocations(const FailingAllocations&) = delete;
  FailingAllocations& operator=(const FailingAllocations&) = delete;
  ~FailingAllocations();

  bool has_failed() const;

 private:
  long first_;
};

/// Runs `call` with its first allocation failing, then its second, and so on, until a run has no
/// failure left. Each run with a failure must throw a kvattn error, which goes to `check`.
template <class Call, class Check>
void fail_each_allocation(Shortage shortage, Call call, Check check) {
  for (long spared = 0;; ++spared) {
    SCOPED_TRACE(::testing::Message() << "after " << spared << " allocations");
    std::exception_ptr thrown;
    bool failed = false;
    {
      const FailingAllocations failing(spared, shortage);
      try {
        call();
      } catch (...) {
        thrown = std::current_exception();
      }
      failed = failing.has_failed();
    }
    if (!failed) {
      EXPECT_GT(spared, 0) << "the call allocates nothing";
      return;
    }
    ASSERT_TRUE(thrown) << "the failure went unreported";
    try {
      std::rethrow_exception(thrown);
    } catch (const kvattn::Error& error) {
      check(error);
    } catch (const std::exception& error) {
      FAIL() << error.what() << " escaped";
    }
  }
}
