// The public names of the other three headers in release 0.1.0, under the same promise as
// core_test.cpp.
#include <kvattn/interop/eigen.hpp>
#include <kvattn/testing/conformance.hpp>

#include <unsupported/Eigen/CXX11/Tensor>

#ifdef KVATTN_HAS_GGML
#include <kvattn/interop/ggml.hpp>
#endif

namespace {

using Tested = kvattn::DenseCache<kvattn::Store<kvattn::F16>>;
constexpr kvattn::testing::Layer layer{{1, 8}, 2};
static_assert(layer.shape.key_dim == 8 && layer.query_heads == 2);

Tested make_tested(const kvattn::Shape& of, kvattn::Index sequences, kvattn::Index capacity) {
  return {of, {sequences, capacity}};
}

[[maybe_unused]] const bool registered =
    kvattn::testing::register_conformance<Tested>("PromisedByType", {layer}) &&
    kvattn::testing::register_conformance("PromisedByMaker", make_tested, {layer},
                                          kvattn::Serial{});

TEST(Promised, Eigen) {
  Eigen::ThreadPool threads(2);
  const kvattn::EigenPool pool(threads);
  static_assert(kvattn::Executor<kvattn::EigenPool>);
  EXPECT_EQ(pool.threads(), 2);
  const Eigen::MatrixXf threes = Eigen::MatrixXf::Constant(1, 8, 3);
  Eigen::Tensor<float, 3> out(1, 1, 8);
  Tested cache(layer.shape, {.capacity = 1});
  cache.append(0, kvattn::rows(threes, 1), kvattn::rows(threes, 1), pool);
  attend(cache, 0, kvattn::rows(threes, 1), kvattn::rows(out), pool);
  EXPECT_NEAR(out(0, 0, 7), 3, 1e-4);
}

#ifdef KVATTN_HAS_GGML
TEST(Promised, Ggml) {
  ggml_context* const context = ggml_init({1 << 16, nullptr, false});
  const auto filled = [&](int length, float value) {
    ggml_tensor* const tensor = ggml_new_tensor_1d(context, GGML_TYPE_F32, length);
    std::fill_n(static_cast<float*>(tensor->data), length, value);
    return tensor;
  };
  ggml_tensor* const out = filled(8, 0);
  attend(kvattn::view_from_ggml(filled(8, 1), filled(8, 3)),
         {{.bias = kvattn::bias_from_ggml(filled(1, 0), 0, 1)}},
         kvattn::queries_from_ggml(filled(8, 1)), kvattn::outputs_from_ggml(out));
  EXPECT_NEAR(static_cast<float*>(out->data)[7], 3, 1e-4);
  ggml_free(context);
}
#endif

}  // namespace
