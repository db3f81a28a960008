#include "engine.hpp"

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
