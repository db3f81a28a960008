// Draft trees: a node gets what it would on its path alone.
#include "support/subjects.hpp"

namespace kvattn::tests {
namespace {

TEST(DraftTree, EachNodeGetsWhatDecodingItsPathWould) {
  const Shape shape{2, 16};
  const float slopes[] = {0.5F, 0.1F, 0.02F, 0};
  const Options options{.alibi_slopes = slopes};
  Random random(1);
  // The larger tree has matrix jobs, several of them, and nodes in several tiles.
  for (const auto& [past, nodes] : {std::pair<Index, Index>{0, 9}, {120, 200}}) {
    const Tokens tokens = random.tokens(past + nodes, shape);
    const Tensor queries = random.tensor(nodes, 4, 16);
    std::vector<Index> parents;
    for (Index i = 0; i < nodes; ++i) {
      parents.push_back(random.between(std::max<Index>(-1, i - 9), i - 1));
    }
    AnyPagedCache cache = make_paged_cache(
        {.kv_cache_precision = Precision::f32}, shape,
        {.pages = 60, .page_size = 16, .window = 7, .keep_first = 2, .slack = nodes});
    cache.create(0);
    append(cache, 0, tokens.slice(0, past));
    append(cache, 0, tokens.slice(past, nodes));
    Tensor outputs(nodes, 4, 16);
    attend(cache, {{.queries = nodes, .parents = parents}}, queries, outputs, options, Threads{2});
    for (Index node = 0; node < nodes; ++node) {
      std::vector<Index> path;
      for (Index i = node; i >= 0; i = parents[to_size(i)]) path.insert(path.begin(), past + i);
      cache.fork(0, 1);
      cache.keep(1, past, path);
      Tensor alone(1, 4, 16);
      attend(cache, 1, queries.slice(node, 1), alone, options);
      cache.release(1);
      for (Index i = 0; i < 64; ++i) {
        ASSERT_NEAR(outputs.data[to_size(node * 64 + i)], alone.data[to_size(i)], 1e-5) << node;
      }
    }
  }
}

TEST(DraftTree, RefusesParentsThatAreNotATreeOfItsQueries) {
  Subject subject = make_subject({F16::format}, {F16::format}, {{1, 8}});
  subject.reset(1, 3);
  subject.append(0, subject.new_tokens(3));
  const auto verify = [&](Index queries, const std::vector<Index>& parents) {
    subject.attend({{.queries = queries, .parents = parents}}, subject.new_queries(queries),
                   {.causal = false});
  };
  expect_refused("parent of query 1 is 1", [&] { verify(3, {-1, 1, 0}); });
  expect_refused("parent of query 0 is 2", [&] { verify(3, {2, -1, -1}); });
  expect_refused("parent of query 2 is -2", [&] { verify(3, {-1, 0, -2}); });
  expect_refused("parents has 2 entries", [&] { verify(3, {-1, 0}); });
  expect_refused("append the queries' own tokens", [&] { verify(4, {-1, 0, 0, 0}); });
}

}  // namespace
}  // namespace kvattn::tests
