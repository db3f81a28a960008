// Values are sampled if KVATTN_GGML_SAMPLE_BELOW is 0.15, as launcher_test.sh sets it, and else
// not.
#include <cstdlib>

#include "small_engine.hpp"

namespace kvattn::tests {
namespace {

bool is_sampling_asked_for() {
  const char* const setting = std::getenv("KVATTN_GGML_SAMPLE_BELOW");
  return setting != nullptr && std::strtod(setting, nullptr) > 0;
}

TEST(Sampled, InEveryTypeOnlyIfAsked) {
  const auto peaked = [](MaskCell cell) {
    return cell.key == 0 ? 10 : cell.key < 1500 && cell.key % 100 != 7 ? 0 : -INFINITY;
  };
  for (const ggml_type type : cache_types()) {
    FlashGraph flash({.keys = type, .values = type, .tokens = 1536, .mask = peaked});
    const double error = flash.accuracy(flash.output(Side::preloaded)).arithmetic.value();
    EXPECT_TRUE(flash.was_taken);
    EXPECT_EQ(error > 0.01, is_sampling_asked_for()) << ggml_type_name(type) << ": " << error;
    EXPECT_LT(error, 0.2) << ggml_type_name(type);
  }
}

/// The chats' cells alternate. Only the first is long enough, and q4_0 has exact tokens.
TEST(Sampled, InALongChatAmongOthersOnlyIfAsked) {
  for (const ggml_type type : {GGML_TYPE_F16, GGML_TYPE_Q8_0, GGML_TYPE_Q4_0}) {
    SCOPED_TRACE(ggml_type_name(type));
    SmallEngine engine({.keys = type, .values = type});
    engine.mean_of_values = 1;
    if (type != GGML_TYPE_Q4_0) engine.latest_tokens = 0;
    for (int turn = 0; turn < 7; ++turn) engine.step({{0, 200}, {1, 70}});
    engine.step({{1, 1}});
    if (is_sampling_asked_for()) engine.allowed_error = 0.05;
    engine.step({{0, 1}});
    EXPECT_EQ(engine.last_error > 5e-3, is_sampling_asked_for()) << engine.last_error;
  }
}

}  // namespace
}  // namespace kvattn::tests
