// Checks that a call fails, with some words in its message.
#pragma once

#include <gmock/gmock.h>

#include <exception>
#include <string>

namespace engine {

template <class Call>
void expect_error(const std::string& words, Call call) {
  EXPECT_THAT(call, ::testing::ThrowsMessage<std::exception>(::testing::HasSubstr(words)));
}

}  // namespace engine
