// The check on first use, with the fault that the emulator was given, if any. This is built both
// with dispatch and from the headers alone.
#include <kvattn/cache/dense_cache.hpp>
#include <kvattn/testing/subject.hpp>

#include <map>

#include "by_hand.hpp"

namespace kvattn::tests::amx {
namespace {

std::string emulated_fault() {
  const char* const setting = std::getenv("KVATTN_AMX_FAULT");
  return setting == nullptr ? "" : setting;
}

/// It is long enough for `relaxed` to take int8 keys.
void expect_a_right_prompt(Arithmetic arithmetic) {
  constexpr Shape shape{1, 32};
  detail::Random random(1);
  const detail::Tokens tokens = random.tokens(400, shape);
  DenseCache<Store<F16>, Store<BF16>> cache(shape, {1, 400});
  cache.append(0, tokens.keys, tokens.values);
  detail::Tokens kept = tokens;
  cache.read(0, 0, kept.keys, kept.values);
  const detail::Tensor queries = random.tensor(40, 4, 32);
  detail::Tensor outputs(40, 4, 32);
  attend(cache.view(), 0, queries, outputs, {.arithmetic = arithmetic});
  detail::Accuracy accuracy;
  accuracy.add(outputs, queries, tokens, kept);
  EXPECT_LE(accuracy.arithmetic.value(),
            accuracy.allowed(Precision::f16, Precision::bf16, arithmetic));
}

// These two come first, so that `attend` makes the check when no other test has.
TEST(AmxCheck, IsNotMadeForCallsThatStayOnTheVectors) {
  DenseCache<Store<F16>> cache({1, 32}, {1, 400});
  const detail::Tensor rows(400, 1, 32);
  detail::Tensor outputs = rows;
  cache.append(0, rows, rows);
  const Counts run = counts_of([&] { attend(cache.view(), 0, rows, outputs); });
  EXPECT_EQ(run.requests, 0);
  EXPECT_EQ(run.instructions, 0);
}

TEST(AmxCheck, LeavesAnotherUsersTiles) {
  const bool may_load = ask_for_tiles();
  const Config config{.palette = 1, .bytes = {8}, .rows = {1}};
  configure(config);
  if (may_load) load_tile<0>(numbered(5));
  expect_a_right_prompt(Arithmetic::fast);
  EXPECT_EQ(current_config(), config);
  if (may_load) {
    EXPECT_EQ(stored_tile<0>(), (Tile{{{5, 6}}}));
  }
  release();
}

TEST(AmxCheck, SaysWhyItFellBack) {
  const std::map<std::string, const char*> reasons = {{"", ""},
                                                      {"permission", "Linux refused"},
                                                      {"bf16", "bf16 products gave a wrong"},
                                                      {"int8", "int8 products gave a wrong"}};
  const std::string fault = emulated_fault();
  EXPECT_STREQ(isa(), fault.empty() ? "amx" : "avx512_vnni");
  EXPECT_EQ(isa_fallback().empty(), fault.empty());
  EXPECT_PRED_FORMAT2(::testing::IsSubstring, reasons.at(fault), std::string(isa_fallback()));
}

TEST(AmxCheck, IsMadeOnceAndNoTileInstructionFollowsAFailure) {
  static_cast<void>(isa());
  const Counts run = counts_of([] {
    expect_a_right_prompt(Arithmetic::fast);
    expect_a_right_prompt(Arithmetic::relaxed);
  });
  EXPECT_EQ(run.requests, 0);
  if (emulated_fault().empty()) {
    EXPECT_GT(run.bf16_products, 0);
    EXPECT_GT(run.int8_products, 0);
  } else {
    EXPECT_EQ(run.instructions, 0);
  }
}

}  // namespace
}  // namespace kvattn::tests::amx
