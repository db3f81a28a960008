// The public names of kvattn.hpp in release 0.1.0. Every later release must compile and pass this
// file as it is; names that are added later get a file of their own.
//
// Structs are filled by position and then read by name, so the order of their fields is held too.
#include <kvattn/kvattn.hpp>

#include <gtest/gtest.h>

#include <unistd.h>

#include <algorithm>
#include <cmath>
#include <cstdio>
#include <cstdlib>
#include <memory>
#include <sstream>
#include <utility>
#include <vector>

namespace {

using namespace kvattn;

constexpr Index dim = 32;
constexpr Shape shape{1, dim, dim};
constexpr double accuracy = 1e-5;
using Plain = Order<0, 2, 1, 3>;

/// Two tokens, of ones and of threes. A query of zeros weighs them alike, and so gives twos.
struct Step {
  std::vector<float> numbers = std::vector<float>(2 * dim, 1.0F);
  std::vector<float> zeros = std::vector<float>(dim);
  std::vector<float> out = std::vector<float>(dim);
  ConstRows tokens = rows(std::as_const(numbers).data(), 2, 1, dim);
  ConstRows query = rows(zeros.data(), 1, 1, dim);
  Rows output = rows(out.data(), 1, 1, dim);

  Step() { std::fill_n(&numbers[dim], dim, 3.0F); }

  template <class Cache>
  float answer(const Cache& cache, const Request& request = {}, const Options& options = {}) {
    attend(cache, {request}, query, output, options);
    return out[0];
  }
};

struct OwnExecutor {
  static int threads() { return 2; }
  static void run(int count, Task task) { Serial::run(count, task); }
};

static_assert(std::is_same_v<Index, std::int64_t> && std::is_same_v<Axes, std::array<Index, 4>>);
static_assert(Executor<Serial> && Executor<OpenMP> && Executor<OwnExecutor> && !Executor<int>);
static_assert(std::derived_from<Error, std::runtime_error> &&
              std::derived_from<ArgumentError, Error> && std::derived_from<CapacityError, Error> &&
              std::derived_from<FileError, Error>);
static_assert(Half(1.0F).bits == 0x3c00 && float{Half(0.5F)} == 0.5F);
static_assert(BFloat16(1.0F).bits == 0x3f80 && float{BFloat16(0.5F)} == 0.5F);
static_assert(PageBytes{1, 2, 3}.values == 2 && PageBytes{1, 2, 3}.alignment == 3);
static_assert(shape.heads == 1 && shape.key_dim == dim && shape.value_dim == dim);

template <class Keys, class Values = Keys>
void expect_decodes() {
  Step step;
  DenseCache<Keys, Values> cache(shape, {.capacity = 2});
  cache.append(0, step.tokens, step.tokens);
  EXPECT_NEAR(step.answer(cache), 2, 0.02);
}

TEST(Promised, FormatsAndLayouts) {
  expect_decodes<Store<F32>, Store<F16, Tiled>>();
  expect_decodes<Store<BF16, Order<1, 2, 0, 3>>>();
  expect_decodes<Store<U8<WholeHead>>, Store<S8<32>>>();
  expect_decodes<Store<U4<ByChannel>>, Store<S4<16>>>();
  EXPECT_STRNE(isa(), "");
}

TEST(Promised, Tasks) {
  int sum = 0;
  const auto add = [&](int i) { sum += i; };
  const Task task(&add);
  task(5);
  OpenMP{1}.run(3, task);
  EXPECT_EQ(sum, 5 + 0 + 1 + 2);
  EXPECT_EQ(Serial::threads(), 1);
}

TEST(Promised, Rows) {
  std::uint16_t memory[64] = {};
  constexpr RowStrides strides{32, 16, 2};
  static_assert(strides.token == 32 && strides.head == 16 && strides.dim == 2);
  const Rows view = rows<Half>(memory, 1, 2, 3, strides);
  EXPECT_TRUE(view.data == memory && view.precision == Precision::f16);
  EXPECT_EQ((Axes{view.tokens, view.heads, view.dim}), (Axes{1, 2, 3}));
  EXPECT_EQ((Axes{view.token_stride, view.head_stride, view.dim_stride}), (Axes{32, 16, 2}));
  const ConstRows listed{memory, Precision::f16, 1, 2, 3, 4, 5, 6};
  EXPECT_EQ((Axes{listed.tokens, listed.heads, listed.dim}), (Axes{1, 2, 3}));
  EXPECT_EQ((Axes{listed.token_stride, listed.head_stride, listed.dim_stride}), (Axes{4, 5, 6}));
  const ConstRows fixed = rows<BFloat16>(static_cast<const void*>(memory), 1, 1, 1);
  EXPECT_EQ(fixed.precision, Precision::bf16);
}

TEST(Promised, DenseCache) {
  constexpr DenseSize size{2, 4, false};
  static_assert(size.sequences == 2 && size.capacity == 4 && !size.huge_pages);
  Step step;
  DenseCache<Store<F32>> typed(shape, size);
  EXPECT_EQ(typed.bytes(), DenseCache<Store<F32>>::bytes_for(shape, size));
  AnyDenseCache cache = std::move(typed);
  EXPECT_EQ((Axes{cache.sequences(), cache.capacity(), cache.shape().key_dim}), (Axes{2, 4, dim}));
  cache.append(0, step.tokens, step.tokens, OwnExecutor{});
  cache.append({{0}, {1}}, step.tokens, step.tokens, OpenMP{2});
  EXPECT_TRUE(cache.can_append(0, 1) && !cache.can_append({{0, 2}}) && cache.can_truncate(0, 2));
  EXPECT_THROW(cache.append(0, step.tokens, step.tokens), CapacityError);
  cache.truncate(0, 2);
  EXPECT_EQ(cache.length(0), 2);
  EXPECT_THROW(cache.length(2), ArgumentError);
  cache.read(0, 1, step.output);
  EXPECT_EQ(step.out[0], 3);
  cache.read(0, 0, step.output, step.output);
  EXPECT_EQ(step.out[0], 1);
}

TEST(Promised, PagedCache) {
  constexpr PagedSize size{4, 16, 8, 1, 2, false, 3};
  static_assert(size.pages == 4 && size.page_size == 16 && size.window == 8 &&
                size.keep_first == 1 && size.slack == 2 && !size.huge_pages && size.sequences == 3);
  Step step;
  PagedCache<Store<F32>> typed(shape, size);
  EXPECT_EQ(typed.bytes(), PagedCache<Store<F32>>::bytes_for(shape, size));
  AnyPagedCache& cache = typed;
  EXPECT_EQ((Axes{cache.pages(), cache.page_size(), cache.shape().heads}), (Axes{4, 16, 1}));
  EXPECT_EQ((Axes{cache.window(), cache.keep_first(), cache.slack()}), (Axes{8, 1, 2}));
  cache.create(7);
  EXPECT_TRUE(cache.can_append(7, 2) && cache.can_append({{7}}) && cache.pages_needed(7, 17) == 2);
  cache.append(7, step.tokens, step.tokens);
  cache.fork(7, 8);
  EXPECT_EQ((Axes{cache.sequences(), cache.free_pages(), cache.shared_pages()}), (Axes{2, 3, 1}));
  EXPECT_EQ(cache.pages_needed({{7}, {8}}), 1);
  cache.append({{8, 2}}, step.tokens, step.tokens, Serial{});
  cache.reorder({7, 8}, {8, 7});
  cache.trim(7);
  EXPECT_TRUE(cache.length(7) == 4 && cache.can_truncate(7, 2));
  cache.truncate(7, 2);
  cache.release(8);
  EXPECT_FALSE(cache.contains(8));
  EXPECT_NEAR(step.answer(cache.view(), {7}), 2, accuracy);
  cache.read(7, 1, step.output);
  EXPECT_EQ(step.out[0], 3);
}

TEST(Promised, Attention) {
  Step step;
  DenseCache<Store<F32>> cache(shape, {.capacity = 2});
  cache.append(0, step.tokens, step.tokens);
  const auto expect_twos = [&] { EXPECT_NEAR(std::exchange(step.out[0], 0), 2, accuracy); };
  attend(cache, 0, step.query, step.output);
  expect_twos();
  attend(cache, 0, step.query, step.output, OpenMP{.count = 2});
  expect_twos();
  attend(cache, 0, step.query, step.output, {.arithmetic = Arithmetic::fast}, Serial{});
  expect_twos();
  attend(cache, std::vector<Request>(1), step.query, step.output, OpenMP{});
  expect_twos();

  Plan plan;
  plan.prepare(cache.view(), {{0}}, step.query, step.output, {}, OpenMP{1}.threads());
  static_assert(noexcept(plan.work(0, 1)));
  plan.work(0, plan.threads());
  expect_twos();
  EXPECT_GT(plan.workspace_bytes(), 0);
  for (const std::string& name : {plan.key_kernels(), plan.value_kernels(), plan.blocking(0)}) {
    EXPECT_NE(name, "");
  }
}

TEST(Promised, OptionsAndRequests) {
  Step step;
  DenseCache<Store<F32>> cache(shape, {.capacity = 2});
  cache.append(0, step.tokens, step.tokens);
  const float slopes[] = {0};
  const float sinks[] = {0};
  float lse[1] = {};
  const Options options{0.5F, false, 2, 3, 4, 5, slopes, sinks, lse, Arithmetic::exact};
  EXPECT_TRUE(options.scale == 0.5F && !options.causal && options.window == 2 &&
              options.lookahead == 3 && options.keep_first == 4 && options.softcap == 5);
  EXPECT_TRUE(options.alibi_slopes.data() == slopes && options.sinks.data() == sinks &&
              options.lse.data() == lse);
  EXPECT_NEAR(step.answer(cache, {}, options), 4.0F / 3, accuracy);
  EXPECT_NEAR(lse[0], std::log(3.0F), accuracy);

  constexpr BiasStrides strides{4, 2, 1};
  static_assert(strides.query == 4 && strides.head == 2 && strides.key == 1);
  const bool hidden[] = {false};
  const Bias mask = bias(hidden, 1, 1, 1, strides).starting_at(1);
  EXPECT_EQ(mask.first_key, 1);
  float shares[2] = {};
  const Index heads[] = {0};
  const Weights weights{shares, heads, 2, 0};
  EXPECT_TRUE(weights.data.data() == shares && weights.heads.data() == heads && weights.keys == 2 &&
              weights.first_key == 0);
  const Request request{0, 1, 5, mask, 0, 2, true, weights};
  EXPECT_TRUE(request.sequence == 0 && request.queries == 1 && request.position == 5 &&
              request.bias.first_key == 1 && request.first_key == 0 && request.end_key == 2 &&
              request.causal == true && request.weights.keys == 2);
  EXPECT_NEAR(step.answer(cache, request), 1, accuracy);
  EXPECT_NEAR(shares[0], 1, accuracy);
  EXPECT_EQ(shares[1], 0);
  const std::uint16_t zero = 0;
  EXPECT_NEAR(step.answer(cache, {.bias = bias<Half>(&zero, 1, 1, 1)}), 2, accuracy);
}

TEST(Promised, Merge) {
  Step step;
  const float zero[] = {0};
  float lse[1] = {};
  const Partial first{rows(step.numbers.data(), 1, 1, dim), zero};
  const Partial second{.outputs = rows(&step.numbers[dim], 1, 1, dim), .lse = zero};
  merge({first, second}, step.output, lse);
  EXPECT_NEAR(step.out[0], 2, accuracy);
  EXPECT_NEAR(lse[0], std::log(2.0F), accuracy);
}

TEST(Promised, SharedValues) {
  Step step;
  DenseCache<Store<F32, Plain>, SharedWithKeys> cache(shape, {.capacity = 4});
  cache.append(0, step.tokens);
  cache.append({{0, 2}}, step.tokens, Serial{});
  EXPECT_NEAR(step.answer(cache, {}, {.scale = 1}), 2, accuracy);
  const auto keys = store_view<Store<F32, Plain>>(step.numbers.data(), {1, 1, 2, dim});
  EXPECT_NEAR(step.answer(CacheView{keys, shared_with_keys(keys, dim)}, {}, {.scale = 1}), 2,
              accuracy);
}

TEST(Promised, OwnMemory) {
  Step step;
  float keys[2 * dim] = {};
  std::uint8_t codes[2 * dim] = {};
  Half scales[2];
  Half offsets[2];
  const Index lengths[] = {2};
  const Scales planes{.scales = scales, .offsets = offsets, .strides = {2, 2, 1, 1}};
  const WritableCacheView view{
      store_view<F32, Plain>(keys, {1, 1, 2, dim}, {2 * dim, 2 * dim, dim, 1}),
      store_view<U8<32>, Plain>(codes, {1, 1, 2, dim}, {},
                                {planes.scales, planes.offsets, planes.strides}),
      lengths, BlockTables{}};
  write(view, 0, 0, step.tokens, step.tokens, Serial{});
  EXPECT_NEAR(step.answer(view), 2, accuracy);
  const CacheView seen{
      .keys = view.keys, .values = view.values, .lengths = view.lengths, .tables = view.tables};
  read(seen.view(), 0, 1, step.output);
  EXPECT_EQ(step.out[0], 3);
  read(view.view(), 0, 0, step.output, step.output);
  EXPECT_EQ(step.out[0], 1);
}

TEST(Promised, OwnPages) {
  Step step;
  const CacheConfig config{Precision::f32};
  const PageBytes bytes = page_bytes<Store<F32>>(shape, 16);
  EXPECT_EQ(bytes.keys, page_bytes(config, shape, 16).values);
  const Index stride = bytes.keys + bytes.values;
  const auto size = static_cast<std::size_t>(2 * stride);
  const std::unique_ptr<void, void (*)(void*)> owner(
      std::aligned_alloc(static_cast<std::size_t>(bytes.alignment), size), std::free);
  const std::span memory(static_cast<std::byte*>(owner.get()), size);
  const PagePool pool{memory, memory.subspan(static_cast<std::size_t>(bytes.keys)), 2, 16, stride};
  EXPECT_TRUE(pool.keys.size() > pool.values.size() && pool.pages == 2 && pool.page_size == 16 &&
              pool.stride == stride);
  const Index lengths[] = {2};
  const std::int32_t entries[] = {1};
  const std::int32_t begins[] = {0, 1};
  WritableCacheView views[] = {paged_view<Store<F32>>(shape, pool),
                               paged_view(config, shape, pool)};
  views[0].lengths = views[1].lengths = lengths;
  views[0].tables = {.entries = entries, .stride = 1, .begins = {}};
  views[1].tables = {entries, 0, begins};
  write(views[0], {{0, 2}}, step.tokens, step.tokens, Serial{});
  EXPECT_NEAR(step.answer(views[1]), 2, accuracy);
}

TEST(Promised, Configuration) {
  const CacheConfig config{Precision::bf16, Precision::s8, Precision::u4, 8,    WholeHead,
                           Tiled{},         Plain{},       Tiled{},       false};
  EXPECT_EQ(config, CacheConfig::parse(
                        "kv_cache_precision=bf16; key_cache_precision=s8; value_cache_precision=u4;"
                        "key_cache_group_size=8; value_cache_group_size=head;"
                        "kv_cache_layout=tiled; key_cache_layout=0,2,1,3; value_cache_layout=tiled;"
                        "values_shared_with_keys=false"));
  EXPECT_TRUE(config.kv_cache_precision && config.kv_cache_layout && config.key_cache_layout &&
              config.value_cache_layout && config.values_shared_with_keys == false);
  std::ostringstream printed;
  printed << config;
  EXPECT_EQ(printed.str(), config.to_string());
  EXPECT_EQ(config.resolve(shape).key_cache_group_size, 8);
  const CacheConfig resolved =
      CacheConfig{.key_cache_precision = Precision::u8}.resolve({Precision::s4}, shape);
  EXPECT_TRUE(resolved.value_cache_precision == Precision::s4 &&
              resolved.value_cache_group_size == 32);
  EXPECT_EQ(make_dense_cache(config, shape, {1, 2}).bytes(),
            dense_cache_bytes(config, shape, {1, 2}));
  EXPECT_EQ(make_paged_cache(config, shape, {2}).bytes(), paged_cache_bytes(config, shape, {2}));
}

TEST(Promised, CopiesAndPromptFiles) {
  Step step;
  DenseCache<Store<F32>> dense(shape, {.capacity = 2});
  PagedCache<Store<F32>> paged(shape, {.pages = 1});
  dense.append(0, step.tokens, step.tokens);
  paged.create(0);
  EXPECT_TRUE(can_copy_sequence(dense, 0, paged, 0));
  copy_sequence(dense, 0, paged, 0);
  const std::vector<CacheRef> layers = {dense, paged};
  EXPECT_NEAR(step.answer(layers[1].view()), 2, accuracy);

  const std::string path = ::testing::TempDir() + "kvattn-" + std::to_string(getpid()) + ".kv";
  const std::int32_t ids[] = {5, 6};
  const SaveOptions saving{"model", ids};
  const LoadOptions loading{saving.model, saving.tokens.first(1)};
  save_prompt(path, layers, 0, saving);
  EXPECT_TRUE(can_load_prompt(path, layers, 0, {.model = loading.model, .match = loading.match}));
  const PromptInfo info = load_prompt(path, layers, 0, loading);
  EXPECT_TRUE(info.length == 1 && info.model == "model" && info.tokens.size() == 2);
  EXPECT_NEAR(step.answer(paged), 1, accuracy);
  EXPECT_EQ((PromptInfo{1, "model", {5, 6}}.tokens), info.tokens);
  std::remove(path.c_str());
  EXPECT_THROW(load_prompt(path, layers, 0), FileError);
}

}  // namespace
