// What .ci/compilers.sh builds under other compilers, libraries and flags: the conformance
// suite on 4, 8 and 16 bits, with real threads that a sanitizer can follow.
#include <kvattn/interop/eigen.hpp>
#include <kvattn/testing/conformance.hpp>

namespace {

using namespace kvattn;

Eigen::ThreadPool threads(3);

[[maybe_unused]] const bool registered =
    kvattn::testing::register_conformance<PagedCache<Store<U4<32>>, Store<U8<32>>>>(
        "Integers", {{.shape = {.heads = 2, .key_dim = 64}, .query_heads = 8}},
        EigenPool(threads)) &&
    kvattn::testing::register_conformance<DenseCache<Store<F16>>>(
        "Floats", {{.shape = {.heads = 2, .key_dim = 40}}}, EigenPool(threads));

#ifndef __cpp_exceptions
TEST(WithoutExceptions, AnErrorIsPrintedAndEndsTheProgram) {
  GTEST_FLAG_SET(death_test_style, "threadsafe");
  EXPECT_DEATH(DenseCache<Store<F16>>({1, 8}, {.capacity = 0}), "kvattn: size.capacity is 0");
}
#endif

}  // namespace
