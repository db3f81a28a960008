#include "engine.hpp"

#include <kvattn/core/error.hpp>

#include <gtest/gtest.h>

TEST(Linking, EachFileRunsTheKernelsOfItsOwnFlags) {
  const EngineReport plain = plain_engine();
  const EngineReport vector = vector_engine();
  EXPECT_STREQ(plain.isa, "generic");
  EXPECT_STRNE(vector.isa, "generic");
  EXPECT_NE(plain.kernel, vector.kernel);
  EXPECT_EQ(plain.output, 2);
  EXPECT_EQ(vector.output, 2);
}

TEST(Linking, AViewFromTheOtherFileIsRefused) {
  EXPECT_THROW(plain_engine(vector_engine().view), kvattn::ArgumentError);
  EXPECT_THROW(vector_engine(plain_engine().view), kvattn::ArgumentError);
}
