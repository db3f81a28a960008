#include <cmath>

#include "support/guarded.hpp"
#include "support/own_store.hpp"
#include "support/subjects.hpp"

namespace kvattn::tests {
namespace {

using HeadMajor = Order<0, 2, 1, 3>;
using Transposed = Order<0, 2, 3, 1>;

std::string kernels_for(const CacheView& view) {
  Tensor queries(0, view.keys.heads, view.keys.geometry().dim);
  Tensor outputs(0, view.keys.heads, view.values.geometry().dim);
  Plan plan;
  plan.prepare(view, {}, queries, outputs);
  return plan.key_kernels() + " " + plan.value_kernels();
}

TEST(ExternalView, FollowsAnEnginesF16ArraysAsTheyGrow) {
  std::vector<Half> keys(std::size_t{2} * 49152, Half(detail::not_a_number));
  std::vector<Half> values = keys;
  Random random(3);
  std::vector<Tokens> held(2, random.tokens(0, {6, 64}));
  for (Index length = 1; length <= 128; ++length) {
    for (Index s = 0; s < 2; ++s) {
      Tokens token = random.tokens(1, {6, 64});
      for (Index i = 0; i < Index{6} * 64; ++i) {
        const Index head = s * 49152 + i / 64 * 8192;
        float& key = token.keys.data[to_size(i)];
        float& value = token.values.data[to_size(i)];
        key = static_cast<float>(keys[to_size(head + (length - 1) * 64 + i % 64)] = Half(key));
        value =
            static_cast<float>(values[to_size(head + (length - 1) * 64 + i % 64)] = Half(value));
      }
      held[to_size(s)].extend(token);
    }
    const CacheView view{
        store_view<F16, HeadMajor>(keys.data(), {2, 6, length, 64}, {49152, 8192, 64, 1}),
        store_view<F16, Transposed>(values.data(), {2, 6, 64, length}, {49152, 8192, 1, 64})};
    const Tensor queries = random.tensor(2, 6, 64);
    Tensor outputs(2, 6, 64);
    attend(view, {{0}, {1}}, queries, outputs);
    detail::RelativeError error;
    for (Index s = 0; s < 2; ++s) {
      error.add(outputs.slice(s, 1).data,
                detail::reference_attention(queries.slice(s, 1), held[to_size(s)]));
    }
    ASSERT_LE(error.value(), 1e-5) << length << " tokens";
    ASSERT_EQ(kernels_for(view), "dim-innermost/f32 dim-innermost/f32");
  }
}

void expect_view_acts_as_a_cache(const StoreChoice& store, Index dim, Index capacity,
                                 Index length) {
  const OwnStore keys(store, capacity, dim);
  const OwnStore values(store, capacity, dim);
  const Index lengths[] = {0, length};
  const WritableCacheView view{keys.view, values.view, lengths};
  Subject subject = make_subject(store, store, {{2, dim}, 6});
  subject.reset(1, length);
  subject.append(0, subject.new_tokens(length));
  const Tokens& tokens = subject.appended(0);
  write(view, 1, 0, tokens.keys, tokens.values);

  Tokens stored = tokens;
  read(view, 1, 0, stored.keys, stored.values);
  expect_same_bits(stored, subject.stored(0));

  const Tensor queries = subject.new_queries(subject.enough_queries());
  Tensor outputs = subject.new_outputs(queries.tokens);
  attend(view, 1, queries, outputs, {.causal = false});
  detail::Accuracy accuracy;
  accuracy.add(outputs, queries, tokens, stored, {.causal = false});
  subject.expect_accurate(accuracy);
}

TEST(ExternalView, ReadsNothingPastItsLengthOrItsMemory) {
  for (const auto& [dim, group] : {std::pair{64, 32}, {6, 6}, {40, 8}}) {
    for (const StoreChoice& store : stores(all_layouts(), group)) {
      if (store.layout.tiled) continue;
      SCOPED_TRACE(store.name());
      expect_view_acts_as_a_cache(store, dim, 40, 13);
      expect_view_acts_as_a_cache(store, dim, 83, 83);
      expect_view_acts_as_a_cache(store, dim, 16, 16);
    }
  }
}

/// Overwrites a value of head 0, or else its scale.
void spoil(const detail::StoreView& store, Index position, float bad) {
  const detail::Planes token = token_at(store, 0, position, 0);
  const Precision precision = store.info->precision;
  const auto put = [](std::byte* at, auto number) { std::memcpy(at, &number, sizeof number); };
  if (precision == Precision::f32) return put(token.codes, bad);
  if (precision == Precision::bf16) return put(token.codes, BFloat16(bad));
  put(precision == Precision::f16 ? token.codes : token.scales, Half(bad));
}

TEST(ExternalView, ABadTokenGivesNoNumberIfVisibleAndHasNoEffectIfHidden) {
  for (const StoreChoice& store : stores()) {
    if (store.layout.tiled) continue;
    for (const float bad : {detail::not_a_number, detail::infinity, -detail::infinity}) {
      for (const bool in_keys : {true, false}) {
        SCOPED_TRACE(::testing::Message() << store.name() << " " << in_keys << " " << bad);
        const OwnStore keys(store, 60, 32);
        const OwnStore values(store, 60, 32);
        const Tokens tokens = Random(4).tokens(60, {2, 32});
        write({keys.view, values.view}, 0, 0, tokens.keys, tokens.values);
        const auto answer = [&](Index window) {
          Tensor outputs(1, 2, 32);
          attend(CacheView{keys.view, values.view}, 0, Tensor(1, 2, 32, 1), outputs,
                 {.window = window});
          return outputs;
        };
        const Tensor expected = answer(39);
        spoil((in_keys ? keys : values).view, 20, bad);
        expect_same_bits(answer(39), expected);
        for (const Index window : {40, 60}) {
          EXPECT_FALSE(std::isfinite(answer(window).at(0, 0, 0)));
          EXPECT_TRUE(std::isfinite(answer(window).at(0, 1, 0)));
        }
      }
    }
  }
}

TEST(ExternalView, ABadTokenSpoilsOnlyTheRowsThatSeeIt) {
  for (const StoreChoice& store : stores()) {
    if (store.layout.tiled) continue;
    SCOPED_TRACE(store.name());
    const OwnStore keys(store, 100, 32);
    const OwnStore values(store, 100, 32);
    const Tokens tokens = Random(4).tokens(100, {2, 32});
    write({keys.view, values.view}, 0, 0, tokens.keys, tokens.values);
    bool mask[100];
    std::ranges::fill(mask, true);
    mask[30] = false;
    const auto answer = [&] {
      Tensor outputs(20, 2, 32);
      attend(CacheView{keys.view, values.view}, {{.queries = 20, .bias = bias(mask, 1, 1, 100)}},
             Tensor(20, 2, 32, 1), outputs, {.softcap = 9});
      return outputs;
    };
    const Tensor expected = answer();
    for (const OwnStore* const side : {&keys, &values}) spoil(side->view, 30, detail::not_a_number);
    spoil(values.view, 90, detail::infinity);
    expect_same_bits(answer().slice(0, 10), expected.slice(0, 10));
    EXPECT_FALSE(std::isfinite(answer().at(10, 0, 0)));
  }
}

TEST(ExternalView, TilesThatAreWhollyHiddenAreNotRead) {
  // The second of two tiles lies in a page that faults.
  const Guarded memory(Index{64} * 32 * 2);
  std::memset(memory.data(), 0, std::size_t{64} * 32 * 2);
  const auto store = store_view<F16, HeadMajor>(memory.data(), {1, 1, 128, 32});
  bool mask[128] = {true};
  for (const Request& request :
       {Request{.bias = bias(mask, 1, 1, 128)}, {.position = 63}, {.end_key = 64}}) {
    Tensor output(1, 1, 32, 7);
    attend(CacheView{store, store}, {request}, Tensor(1, 1, 32), output);
    EXPECT_EQ(output.data[0], 0);
  }
}

TEST(ExternalView, ATileThatOneHeadHidesIsNotReadInThatHead) {
  // The second head's second tile lies in a page that faults.
  const Guarded memory(Index{192} * 32 * 2);
  std::memset(memory.data(), 0, std::size_t{192} * 32 * 2);
  const auto store = store_view<F16, HeadMajor>(memory.data(), {1, 2, 128, 32});
  bool mask[256] = {};
  std::fill_n(mask, 192, true);
  Tensor outputs(1, 2, 32, 7);
  attend(CacheView{store, store}, {{.bias = bias(mask, 1, 2, 128)}}, Tensor(1, 2, 32), outputs);
  EXPECT_EQ(outputs.at(0, 1, 0), 0);
}

TEST(ExternalView, ReachesTokensBeyondFourGibibytes) {
  constexpr Index stride = (Index{1} << 31) + 64;  // in halves
  void* const memory = mmap(nullptr, to_size(4 * stride + 4096), PROT_READ | PROT_WRITE,
                            MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (memory == MAP_FAILED) GTEST_SKIP() << "no address space";  // NOLINT(*-no-int-to-ptr)
  for (const bool slots_are_far : {true, false}) {
    const Axes strides = slots_are_far ? Axes{stride, 0, 32, 1} : Axes{32, 0, stride, 1};
    const auto store = store_view<F16, HeadMajor>(memory, {2, 1, 2, 32}, strides);
    Tensor tokens(2, 1, 32, 1);
    std::ranges::fill(tokens.row(1, 0), 5.0F);
    write({store, store}, 1, 0, tokens, tokens);
    EXPECT_EQ(static_cast<float>(static_cast<Half*>(memory)[stride + 32]), 5);
    Tensor output(1, 1, 32);
    attend(CacheView{store, store}, 1, Tensor(1, 1, 32), output);
    EXPECT_EQ(output.data[0], 3);
  }
  munmap(memory, to_size(4 * stride + 4096));
}

TEST(ExternalView, TakesScalesWithStridesOfTheirOwn) {
  // Each token is an f16 scale and then its int8 codes.
  struct Block {
    Half scale;
    std::int8_t codes[32];
  };
  Block blocks[16];
  for (Block& block : blocks) {
    block.scale = Half(0.5F);
    std::ranges::fill(block.codes, static_cast<std::int8_t>(&block - blocks));
  }
  const auto store =
      store_view<S8<32>, HeadMajor>(std::as_const(blocks)[0].codes, {1, 1, 16, 32}, {0, 0, 34, 1},
                                    {.scales = &blocks[0].scale, .strides = {0, 0, 17, 1}});
  Tensor output(1, 1, 32);
  attend(CacheView{store, store}, 0, Tensor(1, 1, 32), output);
  EXPECT_NEAR(output.data[31], 3.75, 1e-4);
  EXPECT_EQ(kernels_for({store, store}), "dim-innermost/i16 dim-innermost/i16");
}

static_assert(detail::may_hold<const std::uint16_t>(detail::format_info({Precision::bf16})));
static_assert(detail::may_hold<std::byte>(detail::format_info({Precision::f32})));
static_assert(!detail::may_hold<float>(detail::format_info({Precision::f16})));
static_assert(!detail::may_hold<const Half>(detail::format_info({Precision::bf16})));
static_assert(!detail::may_hold<std::int32_t>(detail::format_info({Precision::u8})));

TEST(ExternalView, ReadsButDoesNotWriteWhatIsSharedOrConst) {
  std::int8_t codes[8] = {4, 4, 4, 4, 4, 4, 4, 4};
  Half scale(0.5F);
  using Keys = Store<S8<8>, HeadMajor>;
  const std::pair<const char*, detail::WritableStoreView> flawed[] = {
      {"const scales", store_view<Keys>(codes, {1, 1, 1, 8}, {}, {&std::as_const(scale)})},
      {"strides overlap",
       store_view<Keys>(codes, {1, 1, 2, 8}, {0, 0, 0, 1}, {&scale, {}, {0, 0, 0, 0}})}};
  for (const auto& [cause, store] : flawed) {
    const WritableCacheView view{store, store};
    Tensor row(1, 1, 8);
    expect_refused(cause, [&] { write(view, 0, 0, row, row); });
    attend(view, 0, Tensor(1, 1, 8), row);
    EXPECT_NEAR(row.data[7], 2, 1e-4);
  }
  Half halves[128];
  const auto crossed = store_view<F16, HeadMajor>(halves, {1, 2, 2, 8}, {0, 8, 8, 1});
  const Tensor heads(1, 2, 8);
  expect_refused("keys have strides that overlap", [&] {
    write({crossed, crossed}, 0, 0, heads, heads);
  });
}

TEST(ExternalView, WithoutTokensNeedsNoMemory) {
  const auto store = store_view<F16, HeadMajor>(static_cast<Half*>(nullptr), {1, 1, 0, 8});
  Tensor output(1, 1, 8, 7);
  attend(CacheView{store, store}, 0, Tensor(1, 1, 8), output, {.causal = false});
  EXPECT_EQ(output.data[7], 0);
}

TEST(ExternalView, RefusesWhatDoesNotFit) {
  Half data[256];
  const auto view = [&](const Axes& lengths, const detail::OptionalAxes& strides = {}) {
    return store_view<F16, HeadMajor>(data, lengths, strides);
  };
  const auto good = view({2, 1, 4, 8});
  Tensor row(1, 1, 8);
  const auto use = [&](const CacheView& whole) { attend(whole, 0, row, row); };
  expect_refused("head size is 0", [&] { view({1, 1, 1, 0}); });
  expect_refused("stride of the view is -8", [&] { view({1, 1, 2, 8}, {0, 0, -8, 1}); });
  expect_refused("data are null", [] {
    store_view<F16, HeadMajor>(static_cast<Half*>(nullptr), {1, 1, 1, 8});
  });
  expect_refused("scales are null", [&] {
    store_view<S8<8>, HeadMajor>(static_cast<void*>(data), {1, 1, 1, 8});
  });
  expect_refused("no values", [&] { use({good}); });
  expect_refused("must agree", [&] { use({good, view({2, 1, 5, 8})}); });
  const Index lengths[] = {5, 1, 1};
  expect_refused("3 lengths", [&] { use({good, good, lengths}); });
  expect_refused("length in the view is 5", [&] { use({good, good, {lengths, 2}}); });
  expect_refused("first is 4", [&] { write({good, good}, 0, 4, row, row); });
}

}  // namespace
}  // namespace kvattn::tests
