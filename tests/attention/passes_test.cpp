// Passes of many tiles: what a row gets must not depend on the heads that go through them with it.
#include "support/subjects.hpp"

namespace kvattn::tests {
namespace {

TEST(Passes, EachHeadLeavesOutTheTilesThatItsMaskHides) {
  constexpr Index length = 1400;
  constexpr Index heads = 5;
  for (const StoreChoice& store :
       {StoreChoice{F16::format}, {U8<32>::format, Order<0, 1, 2, 3>::layout}}) {
    Subject subject = make_subject(store, store, {{heads, 32}, heads});
    subject.reset(1, length);
    subject.append(0, subject.new_tokens(length));
    std::vector<float> mask(heads * length);
    for (Index i = 0; i < heads * length; ++i) {
      const Index head = i / length;
      const Index tile = i % length / detail::tile_tokens;
      // The rising bias makes later passes raise the maximum.
      mask[to_size(i)] = (tile + head) % 3 == 0 ? detail::minus_infinity : static_cast<float>(tile);
    }
    const Request request{.bias = bias(mask.data(), 1, heads, length)};
    const Tensor queries = subject.new_queries(1);
    const Tensor together = subject.attend({request}, queries);
    detail::FeatureAccuracy accuracy;
    accuracy.add(together, {}, {}, detail::Reference(queries, subject.appended(0), {}, request),
                 detail::Reference(queries, subject.stored(0), {}, request));
    subject.expect_accurate(accuracy.outputs);
    Tensor apart = subject.new_outputs(1);
    attend(subject.cache().view(), {request}, queries, apart, Threads{8});
    expect_same_bits(apart, together);
  }
}

// A call that prefetches two streams takes its heads in another order.
TEST(Passes, TheOrderOfTheHeadsChangesNoBit) {
  for (const Index heads : {3, 4, 7}) {
    for (const StoreChoice& store : {StoreChoice{F16::format}, {U4<32>::format}}) {
      Subject subject = make_subject(store, store, {{heads, 64}, 2 * heads});
      subject.reset(1, 1100);
      subject.append(0, subject.new_tokens(1100));
      const Tensor queries = subject.new_queries(1);
      expect_same_bits(subject.attend(0, queries, {.prefetch = Prefetch::l2}),
                       subject.attend(0, queries, {.prefetch = Prefetch::none}));
    }
  }
}

}  // namespace
}  // namespace kvattn::tests
