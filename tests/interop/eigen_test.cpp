#include <kvattn/interop/eigen.hpp>

#include <unsupported/Eigen/CXX11/Tensor>

#include "support/allocations.hpp"
#include "support/subjects.hpp"

namespace kvattn::tests {
namespace {

float number(Index token, Index head, Index d) {
  return static_cast<float>(40 * token + 10 * head + d);
}

/// The view must lie at `data`, and hold `number` for each of its tokens, 2 heads and 4 dims.
void expect_numbers(const ConstRows& view, const void* data, Index tokens = 3) {
  EXPECT_EQ(view.data, data);
  DenseCache<Store<F32>> cache({2, 4}, {1, tokens});
  cache.append(0, view, view);
  const Tensor held = stored(cache.view(), 0, {0, tokens}).keys;
  for (Index i = 0; i < tokens * 8; ++i) {
    EXPECT_EQ(held.data[to_size(i)], number(i / 8, i / 4 % 2, i % 4));
  }
}

template <class Matrix>
void fill_and_check(Matrix&& matrix) {
  using Scalar = typename std::remove_cvref_t<Matrix>::Scalar;
  for (Index i = 0; i < 24; ++i) matrix(i / 8, i % 8) = Scalar(number(i / 8, i / 4 % 2, i % 4));
  expect_numbers(rows(matrix, 2), matrix.data());
  expect_numbers(rows(matrix.row(0), 2), matrix.data(), 1);
  expect_numbers(rows(matrix.transpose().col(0), 2), matrix.data(), 1);
}

TEST(Eigen, MatricesAreViewedInPlace) {
  Eigen::MatrixXf large(20, 20);
  fill_and_check(Eigen::MatrixXf(3, 8));
  fill_and_check(Eigen::Matrix<Eigen::half, 3, 8, Eigen::RowMajor>());
  fill_and_check(Eigen::Array<Eigen::bfloat16, 3, 8>());
  fill_and_check(large.block(1, 2, 3, 8));
  fill_and_check(large.block(1, 2, 8, 3).transpose());
  fill_and_check(Eigen::Ref<Eigen::MatrixXf>(large.topLeftCorner(3, 8)));
  fill_and_check(Eigen::Map<Eigen::MatrixXf, 0, Eigen::Stride<20, 2>>(large.data(), 3, 8));
  expect_refused("heads is 3; it must divide the matrix's 20 columns", [&] { rows(large, 3); });
  expect_refused("heads is 0", [&] { rows(large, 0); });
}

template <class Array>
void fill_and_check_tensor(Array&& tensor) {
  using Scalar = typename std::remove_cvref_t<Array>::Scalar;
  for (Index i = 0; i < 24; ++i) {
    tensor(i / 8, i / 4 % 2, i % 4) = Scalar(number(i / 8, i / 4 % 2, i % 4));
  }
  expect_numbers(rows(tensor), tensor.data());
}

TEST(Eigen, TensorsAreViewedInPlace) {
  float memory[24];
  fill_and_check_tensor(Eigen::Tensor<float, 3>(3, 2, 4));
  fill_and_check_tensor(Eigen::Tensor<Eigen::half, 3, Eigen::RowMajor>(3, 2, 4));
  fill_and_check_tensor(Eigen::TensorFixedSize<float, Eigen::Sizes<3, 2, 4>>());
  fill_and_check_tensor(
      Eigen::TensorMap<Eigen::Tensor<float, 3, Eigen::RowMajor>>(memory, 3, 2, 4));
}

// What is const cannot be an output.
static_assert(std::same_as<decltype(rows(std::declval<Eigen::MatrixXf&>(), 1)), Rows>);
static_assert(std::same_as<decltype(rows(std::declval<const Eigen::MatrixXf&>(), 1)), ConstRows>);
static_assert(
    std::same_as<decltype(rows(std::declval<Eigen::Map<const Eigen::MatrixXf>>(), 1)), ConstRows>);
static_assert(
    std::same_as<decltype(rows(std::declval<const Eigen::Tensor<float, 3>&>())), ConstRows>);

Eigen::ThreadPool shared_pool(3);
const bool registered = testing::register_conformance<DenseCache<Store<F16>>>(
    "EigenPool", {{{2, 32}, 4}}, EigenPool(shared_pool));

TEST(Eigen, ThePoolRunsSharesOnItsThreadsWithoutAllocating) {
  const EigenPool executor(shared_pool);
  EXPECT_EQ(executor.threads(), 3);
  int ids[3] = {};
  const auto note = [&](int share) { ids[share] = shared_pool.CurrentThreadId(); };
  const long before = allocation_count();
  executor.run(3, Task(&note));
  EXPECT_EQ(allocation_count(), before);
  EXPECT_EQ(ids[0], -1);
  EXPECT_GE(std::min(ids[1], ids[2]), 0);
}

TEST(Eigen, AllThePoolsThreadsMayUseItAtOnce) {
  std::atomic<int> shares = 0;
  const auto count = [&](int) { ++shares; };
  Eigen::Barrier done(6);
  for (int i = 0; i < 6; ++i) {
    shared_pool.Schedule([&] {
      EigenPool(shared_pool).run(3, Task(&count));
      done.Notify();
    });
  }
  done.Wait();
  EXPECT_EQ(shares, 18);
}

}  // namespace
}  // namespace kvattn::tests
