// What the C interface's tests in C++ share.
#pragma once

#include <kvattn/kvattn.h>

#include <gtest/gtest.h>

#include <memory>
#include <string>

namespace kvattn::tests::c_interface {

/// A struct with its size set.
template <class Struct>
Struct sized() {
  Struct given{};
  given.struct_size = sizeof given;
  return given;
}

inline ::testing::AssertionResult is_status(kvattn_status* status, int code, const char* words) {
  const std::unique_ptr<kvattn_status, void (*)(kvattn_status*)> own(status, kvattn_status_free);
  const std::string message = kvattn_status_message(status);
  const bool matches =
      kvattn_status_code(status) == code && message.find(words) != std::string::npos;
  return ::testing::AssertionResult(matches) << kvattn_status_code(status) << ": " << message;
}

inline ::testing::AssertionResult succeeds(kvattn_status* status) {
  return is_status(status, KVATTN_OK, "");
}

inline ::testing::AssertionResult is_refused(const char* words, kvattn_status* status) {
  return is_status(status, KVATTN_ARGUMENT_ERROR, words);
}

/// Frees a handle.
template <class Handle, void (*Free)(Handle*)>
struct Owned {
  Handle* handle = nullptr;

  Owned() = default;
  Owned(const Owned&) = delete;
  Owned& operator=(const Owned&) = delete;
  ~Owned() { Free(handle); }
  operator Handle*() const { return handle; }
};

using OwnedCache = Owned<kvattn_cache, kvattn_cache_free>;
using OwnedStep = Owned<kvattn_step, kvattn_step_free>;
using OwnedThreads = Owned<kvattn_threads, kvattn_threads_free>;
using OwnedView = Owned<kvattn_view, kvattn_view_free>;

}  // namespace kvattn::tests::c_interface
