#include "support/subjects.hpp"

namespace kvattn::tests {
namespace {

static_assert(std::same_as<decltype(rows(static_cast<float*>(nullptr), 1, 1, 1)), Rows>);
static_assert(std::same_as<decltype(rows(static_cast<const Half*>(nullptr), 1, 1, 1)), ConstRows>);
static_assert(!std::convertible_to<ConstRows, Rows>);
static_assert(Executor<Serial> && Executor<OpenMP> && !Executor<Options>);

TEST(Rows, StridesThatAreLeftOutArePacked) {
  const Rows packed = rows<Half>(static_cast<void*>(nullptr), 2, 3, 5);
  EXPECT_EQ(packed.precision, Precision::f16);
  EXPECT_EQ(packed.token_stride, 15);
  EXPECT_EQ(packed.head_stride, 5);
  const ConstRows fused = rows(static_cast<const float*>(nullptr), 2, 3, 5, {.token = 45});
  EXPECT_EQ(fused.token_stride, 45);
  EXPECT_EQ(fused.head_stride, 5);
}

TEST(Rows, OutputsMayBeTransposedOrReversedButNotOverlap) {
  float data[30] = {};
  const auto check = [&](float* first, const RowStrides& strides) {
    detail::check_output_rows("outputs", rows(first, 2, 3, 5, strides), 2, 3, 5);
  };
  EXPECT_NO_THROW(check(data, {.token = 5, .head = 10}));
  EXPECT_NO_THROW(check(data + 15, {.token = -15}));
  expect_refused("overlap", [&] { check(data, {.token = 14}); });
  expect_refused("overlap", [&] { check(data, {.token = 15, .head = 0}); });
}

TEST(Executors, NeedAThread) {
  expect_refused("thread count is 0", [] { detail::ExecutorRef{OpenMP{0}}; });
}

TEST(Executors, ASingleShareStaysOnTheCallingThread) {
  std::thread::id worker;
  detail::ExecutorRef(Threads{4}).run(1, [&](int) { worker = std::this_thread::get_id(); });
  EXPECT_EQ(worker, std::this_thread::get_id());
}

}  // namespace
}  // namespace kvattn::tests
