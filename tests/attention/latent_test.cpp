// Multi-head latent attention: values that are the first dims of the keys.
#include "support/files.hpp"
#include "support/subjects.hpp"

namespace kvattn::tests {
namespace {

constexpr Shape deepseek{1, 576, 512};
using HeadMajor = Order<0, 2, 1, 3>;

TEST(Latent, DeepSeeksShapeRunsOnDirectKernelsInEveryFormat) {
  Index heads = 16;
  for (const StoreChoice& keys : stores(std::array{HeadMajor::layout})) {
    SCOPED_TRACE(keys.name());
    const Threads threads{2};
    Subject subject(any_maker(keys, {keys.format, keys.layout, true}, heads % 64),
                    {deepseek, heads}, threads);
    subject.reset(1, 300);
    subject.append(0, subject.new_tokens(300));
    subject.expect_accurate(0, subject.new_queries(subject.enough_queries()));
    Tensor outputs = subject.new_outputs(0);
    Plan plan;
    plan.prepare(subject.cache().view(), {}, subject.new_queries(0), outputs, {.scale = 1});
    EXPECT_TRUE(plan.key_kernels().starts_with("dim-innermost/"));
    EXPECT_TRUE(plan.value_kernels().starts_with("dim-innermost/"));
    heads = heads == 128 ? 16 : 2 * heads;
  }
}

class LatentCache : public ::testing::Test {
 protected:
  using Keys = Store<F16, HeadMajor>;

  LatentCache() { dense_.append(0, keys_); }

  Tensor answer(const CacheView& view, Index sequence = 0) const {
    Tensor outputs(1, 16, 512);
    attend(view, sequence, queries_, outputs, {.scale = 0.07F});
    return outputs;
  }

  const CacheConfig config_ = CacheConfig::parse("values_shared_with_keys=true");
  const Tensor keys_ = Random(1).tensor(40, 1, 576);
  const Tensor queries_ = Random(2).tensor(1, 16, 576);
  DenseCache<Keys, SharedWithKeys> dense_{deepseek, {1, 64}};
};

TEST_F(LatentCache, StoresEachTokenOnce) {
  EXPECT_EQ(dense_.bytes(), 64 * 576 * 2);
  EXPECT_EQ(dense_cache_bytes(config_, deepseek, {1, 64}), dense_.bytes());
  EXPECT_EQ((page_bytes<Keys, SharedWithKeys>(deepseek, 64).values), 0);
  EXPECT_EQ(config_.resolve(deepseek).to_string(),
            "key_cache_precision=f16; key_cache_layout=0,2,1,3; values_shared_with_keys=true");
}

TEST_F(LatentCache, ForksCopiesSavesAndLoads) {
  const Tensor expected = answer(dense_.view());
  AnyPagedCache paged = detail::with_sequences(make_paged_cache(config_, deepseek, {8, 16}), 1);
  paged.append({{0, 39}}, keys_.slice(0, 39), Threads{2});
  paged.fork(0, 1);
  paged.append(1, keys_.slice(39, 1));
  expect_same_bits(answer(paged.view(), 1), expected);

  const Folder folder;
  save_prompt(folder / "a", {dense_}, 0);
  EXPECT_LT(read_file(folder / "a").size(), 48 * 576 * 2 + 48 + 88 + 104 + 8 + 8 + 8 + 1);
  load_prompt(folder / "a", {paged}, 0);
  expect_same_bits(answer(paged.view()), expected);

  AnyDenseCache separate = make_dense_cache({.kv_cache_layout = HeadMajor{}}, deepseek, {1, 64});
  copy_sequence(paged, 0, separate, 0);
  expect_same_bits(answer(separate.view()), expected);
  expect_refused("values of their own", [&] { copy_sequence(separate, 0, paged, 0); });
  expect_refused<FileError>("shared with the keys",
                            [&] { load_prompt(folder / "a", {separate}, 0); });
}

TEST_F(LatentCache, WorksInTheCallersMemory) {
  const Index length = 40;
  const detail::Memory memory(dense_.bytes(), detail::Paging::small);
  WritableCacheView pool = paged_view<Keys, SharedWithKeys>(
      deepseek, {.keys = {memory.data(), to_size(memory.bytes())}, .pages = 1});
  const std::int32_t page = 0;
  pool.lengths = {&length, 1};
  pool.tables = {{&page, 1}, 1};
  write(pool, {{0, 40}}, keys_);
  expect_same_bits(answer(pool), answer(dense_.view()));
  const auto array = detail::view_external(F16::format, StoreChoice{}.spec().kernels, HeadMajor{},
                                           memory.data(), {1, 1, 40, 576}, {}, {});
  expect_same_bits(answer({array, shared_with_keys(array, 512)}), answer(dense_.view()));
  expect_refused("its own keys", [&] { answer({pool.keys, dense_.view().values}); });
}

TEST_F(LatentCache, RefusesWhatCannotBeShared) {
  Tensor outputs(1, 16, 512);
  expect_refused("options.scale is missing", [&] { attend(dense_, 0, queries_, outputs); });
  expect_refused("pass the keys alone",
                 [&] { dense_.append(0, keys_.slice(0, 1), Tensor(1, 1, 512)); });
  expect_refused("values are missing", [&] {
    make_dense_cache({}, deepseek, {1, 64}).append(0, keys_);
  });
  expect_refused("is 577", [&] { make_dense_cache(config_, {1, 576, 577}, {1, 1}); });
  expect_refused("ends in axis 3",
                 [&] { CacheConfig{.key_cache_layout = Tiled{}}.resolve(config_, deepseek); });
  expect_refused("leave out", [&] {
    CacheConfig{.value_cache_precision = Precision::u8}.resolve(config_, deepseek);
  });
}

}  // namespace
}  // namespace kvattn::tests
