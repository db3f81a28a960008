// What the tuner's tests share.
#pragma once

#include <kvattn/core/error.hpp>

#include <gmock/gmock.h>

namespace kvattn::bench {

/// Matches a callable that throws a `Kind` whose message holds `cause`.
template <class Kind = ArgumentError>
auto refuses(const char* cause) {
  return ::testing::ThrowsMessage<Kind>(::testing::HasSubstr(cause));
}

}  // namespace kvattn::bench
