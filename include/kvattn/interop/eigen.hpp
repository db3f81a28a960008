// Eigen's matrices, maps and tensors as rows, in place, and its thread pool as an executor.
//
// Include it before Eigen's own headers: it silences g++ 12's false warnings about the AVX-512
// intrinsics that Eigen calls. Elements are float, Eigen::half or Eigen::bfloat16. Rows of what is
// not const can receive outputs. They do not keep a temporary alive, and are fastest when a head's
// dims are adjacent.
#pragma once

#include <kvattn/core/hide_macros.hpp>

#include <kvattn/core/executor.hpp>
#include <kvattn/core/rows.hpp>
#include <kvattn/simd/intrinsics.hpp>

#include <Eigen/Core>
#include <unsupported/Eigen/CXX11/ThreadPool>

namespace kvattn::detail::inline KVATTN_ABI {

template <class T>
concept EigenMatrix = requires {
  std::remove_cvref_t<T>::IsVectorAtCompileTime;
};

template <class T>
concept EigenTensor = requires {
  std::remove_cvref_t<T>::NumDimensions;
}
|| requires { std::remove_cvref_t<T>::NumIndices; };

/// Views Eigen's scalars as `Rows`, or as `ConstRows` if they are const.
template <class Scalar>
auto eigen_rows(Scalar* data, Index tokens, Index heads, Index dim, const RowStrides& strides) {
  using Plain = std::remove_const_t<Scalar>;
  using Own =
      std::conditional_t<std::same_as<Plain, Eigen::half>, Half,
                         std::conditional_t<std::same_as<Plain, Eigen::bfloat16>, BFloat16, Plain>>;
  static_assert(Element<Own>, "rows hold float, Eigen::half or Eigen::bfloat16");
  using Void = std::conditional_t<std::is_const_v<Scalar>, const void, void>;
  return rows<Own>(static_cast<Void*>(data), tokens, heads, dim, strides);
}

}  // namespace kvattn::detail::inline KVATTN_ABI

namespace kvattn::inline KVATTN_ABI {

/// Views a matrix, array, map, block or transpose with a row for each token, and `heads` times dim
/// columns. A type that is always a vector is one token. Throws ArgumentError.
template <detail::EigenMatrix Matrix>
auto rows(Matrix&& matrix, Index heads) {
  using Type = std::remove_cvref_t<Matrix>;
  static_assert((Type::Flags & Eigen::DirectAccessBit) != 0,
                "an expression has no memory to view; assign it to a matrix first");
  constexpr bool vector = Type::IsVectorAtCompileTime != 0;
  const Index columns = vector ? matrix.size() : matrix.cols();
  if (heads < 1 || columns % heads != 0) {
    detail::fail({"heads is ", heads, "; it must divide the matrix's ", columns,
                  " columns, as each of its rows is a token"});
  }
  const Index step = vector ? matrix.innerStride() : matrix.colStride();
  return detail::eigen_rows(matrix.data(), vector ? 1 : matrix.rows(), heads, columns / heads,
                            {vector ? 0 : matrix.rowStride(), columns / heads * step, step});
}

/// Views a Tensor, TensorFixedSize or TensorMap whose indices are (token, head, dim).
template <detail::EigenTensor Tensor>
auto rows(Tensor&& tensor) {
  using Type = std::remove_cvref_t<Tensor>;
  static_assert(!detail::EigenMatrix<Type>, "a matrix needs its heads too: rows(matrix, heads)");
  static_assert(
      requires { tensor.data(); },
      "an expression has no memory to view; assign it to a tensor first");
  static_assert(Type::NumIndices == 3, "a tensor of rows has three indices: token, head and dim");
  const Index tokens = tensor.dimension(0);
  const Index heads = tensor.dimension(1);
  constexpr bool row_major = static_cast<int>(Type::Layout) == static_cast<int>(Eigen::RowMajor);
  return detail::eigen_rows(tensor.data(), tokens, heads, tensor.dimension(2),
                            row_major ? RowStrides{} : RowStrides{1, tokens, tokens * heads});
}

/// An executor that borrows an Eigen thread pool, with the calling thread in place of one of the
/// pool's. Called from a thread of that pool it runs serially, since waiting there could deadlock.
class EigenPool {
 public:
  explicit EigenPool(Eigen::ThreadPoolInterface& pool) : pool_(&pool) {}

  int threads() const { return is_alone() ? 1 : pool_->NumThreads(); }

  void run(int count, Task task) const {
    if (count < 2 || is_alone()) return Serial::run(count, task);
    struct {
      Task task;
      Eigen::Barrier done;
    } shared{task, Eigen::Barrier(static_cast<unsigned>(count - 1))};
    for (int i = 1; i < count; ++i) {
      // This is small enough for std::function to hold without allocating.
      pool_->Schedule([&shared, i] {
        shared.task(i);
        shared.done.Notify();
      });
    }
    task(0);
    shared.done.Wait();
  }

 private:
  bool is_alone() const { return pool_->NumThreads() < 2 || pool_->CurrentThreadId() >= 0; }

  Eigen::ThreadPoolInterface* pool_;
};

}  // namespace kvattn::inline KVATTN_ABI

#include <kvattn/core/restore_macros.hpp>
