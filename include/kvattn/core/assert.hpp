// Checks of the library's own invariants, which a build has only if it defines KVATTN_ASSERTIONS.
//
// A caller's mistake is never an assertion: error.hpp has the checks for those.
#pragma once

#include <kvattn/core/abi.hpp>

#ifdef KVATTN_ASSERTIONS

#include <cstdio>
#include <cstdlib>

namespace kvattn::detail::inline KVATTN_ABI {

[[noreturn]] inline void fail_assertion(const char* condition, const char* file,
                                        int line) noexcept {
  std::fprintf(stderr, "kvattn: %s:%d: assertion failed: %s\n", file, line, condition);
  std::abort();
}

}  // namespace kvattn::detail::inline KVATTN_ABI

#define KVATTN_ASSERT(...) \
  ((__VA_ARGS__) ? void() : ::kvattn::detail::fail_assertion(#__VA_ARGS__, __FILE__, __LINE__))

#else

// The condition is compiled, and never evaluated.
#define KVATTN_ASSERT(...) static_cast<void>(false && (__VA_ARGS__))

#endif
