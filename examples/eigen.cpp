// Attends from Eigen's matrices, on its thread pool, without copying them.
#include <kvattn/interop/eigen.hpp>
#include <kvattn/kvattn.hpp>

#include <cstdio>

using namespace kvattn;

int main() try {
  constexpr Index tokens = 300;
  constexpr Index heads = 4;
  constexpr Index width = heads * 64;

  // A column for each token: its queries, then its keys, then its values.
  Eigen::MatrixXf qkv = Eigen::MatrixXf::Random(3 * width, tokens);
  qkv.bottomRows(width).setConstant(2);
  Eigen::MatrixXf out(width, tokens);

  Eigen::ThreadPool pool(2);
  DenseCache<Store<F16>> cache({.heads = heads, .key_dim = 64}, {.capacity = tokens});
  // rows() wants a row for each token. A transpose is only another view.
  cache.append(0, rows(qkv.middleRows(width, width).transpose(), heads),
               rows(qkv.bottomRows(width).transpose(), heads), EigenPool(pool));
  attend(cache, 0, rows(qkv.topRows(width).transpose(), heads), rows(out.transpose(), heads),
         EigenPool(pool));

  std::printf("the outputs average %.3f\n", static_cast<double>(out.mean()));
  return out.isApproxToConstant(2) ? 0 : 1;  // as every value is
} catch (const Error& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
