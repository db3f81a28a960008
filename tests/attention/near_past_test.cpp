// `attend` shows each query its near past as decoding would, or refuses.
#include "support/decoding.hpp"

namespace kvattn::tests {
namespace {

using NearPast = DecodingTest;

TEST_P(NearPast, UpTo64QueriesAreAsInDecodingWhereverTheyStart) {
  // 8-bit codes are taken as they are, and are that close.
  const bool is_8_bit = has_8_bit_keys() && !bench::is_compact(GetParam().values.format);
  const Tensor expected = decoded(0, 400);
  for (const Index first : {0, 60, 124, 127, 250, 255, 256, 257, 300}) {
    for (const Index count : {5, 64}) {
      const AnyPagedCache cache = start(first + count);
      Tensor outputs(count, query_heads, 32);
      attend(cache, 0, queries_.slice(first, count), outputs, exact);
      expect_alike(outputs, expected.slice(first, count), is_8_bit ? 0.01 : 1e-5);
    }
  }
}

TEST_P(NearPast, ALongCausalCallIsRefusedUnlessItsKeysHave8Bits) {
  const AnyPagedCache cache = start(512);
  const Tensor queries = queries_.slice(0, 512);
  Tensor outputs = queries;
  Tensor one = queries.slice(0, 1);
  const auto all = [&] { attend(cache, 0, queries, outputs); };
  const auto earlier = [&] { attend(cache, {{.position = 200}}, queries.slice(0, 1), one); };
  has_8_bit_keys() ? all() : expect_refused("append_and_attend", all);
  has_8_bit_keys() ? earlier() : expect_refused("append_and_attend", earlier);

  // None of these has a near past that it could miss, or else it accepts that.
  attend(cache, {{.position = 200, .end_key = 100}}, queries.slice(0, 1), one);
  attend(cache, {{.position = -1}}, queries.slice(0, 1), one);
  for (const Options& options :
       {Options{.causal = false, .arithmetic = Arithmetic::exact},
        Options{.arithmetic = Arithmetic::exact, .accept_coded_past = true}}) {
    attend(cache, 0, queries, outputs, options);
    detail::RelativeError error;
    error.add(outputs.data, detail::reference_attention(queries, stored(cache, 0), options));
    EXPECT_LT(error.value(), 1e-5);
  }
}

TEST_P(NearPast, ADraftsNodesGetWhatTheirPathsAloneWould) {
  // Four roots, and a chain under each of the last two.
  const std::vector<Index> parents = {-1, -1, -1, -1, 3, 4, 5, 2, 7};
  const Index count = std::ssize(parents);
  const Tokens plain = tokens_;
  for (const Index first : {56, 60, 62, 63, 64, 124, 126, 252, 255}) {
    tokens_ = plain;
    for (float& x : tokens_.keys.row(first, 0)) x *= 300;  // it would ruin a tile's scales
    const AnyPagedCache tree = start(first + count);
    Tensor outputs(count, query_heads, 32);
    attend(tree, {{.queries = count, .parents = parents}}, queries_.slice(first, count), outputs,
           exact);
    for (Index node = 1; node < count; ++node) {
      std::vector<Index> path;
      for (Index i = node; i >= 0; i = parents[to_size(i)]) path.insert(path.begin(), first + i);
      AnyPagedCache alone = start(first);
      Tensor expected;
      for (const Index t : path) expected = decode(alone, t);
      // A path that finishes a tile of 8-bit keys reads it as codes, and the tree reads it in f16.
      EXPECT_LT(relative_error(outputs.slice(node, 1), expected), has_8_bit_keys() ? 0.01 : 1e-5)
          << "node " << node << " after " << first;
    }
  }
}

INSTANTIATE_TEST_SUITE_P(Tails, NearPast, ::testing::ValuesIn(stores_with_tails),
                         ::testing::PrintToStringParamName());

}  // namespace
}  // namespace kvattn::tests
