// Requests with many rows, whose tiles are packed for the matrix kernels.
#include <cmath>

#include "support/subjects.hpp"

namespace kvattn::tests {
namespace {

constexpr Options relaxed{.causal = false, .arithmetic = Arithmetic::relaxed};

std::string kernels_with(const StoreChoice& store, Index rows, const Options& options) {
  const AnyDenseCache cache = make_cache(store, store, {1, 64}, {1, 64});
  const Tensor queries(rows, 1, 64);
  Tensor outputs(rows, 1, 64);
  Plan plan;
  plan.prepare(cache.view(), {{0, rows}}, queries, outputs, options);
  return plan.key_kernels() + " " + plan.value_kernels();
}

TEST(Matrix, PacksForManyRowsOnly) {
  const Options fast{.causal = false};
  EXPECT_EQ(kernels_with({F16::format}, 48, fast), "tiled/f32 tiled/f32");
  EXPECT_EQ(kernels_with({F16::format}, 48, relaxed), "tiled/f32 tiled/f32");
  EXPECT_EQ(kernels_with({F16::format}, 300, fast), "packed/f32 packed/f32");
  EXPECT_EQ(kernels_with({U8<32>::format}, 300, {.causal = false, .arithmetic = Arithmetic::exact}),
            "packed/f32 packed/f32");
  if (!detail::has_bf16_products()) return;
  EXPECT_EQ(kernels_with({BF16::format}, 300, fast), "packed/bf16 packed/bf16");
  const bool has_unit = detail::has_matrix_unit();
  const std::string on_vectors = std::string_view(isa()).starts_with("avx") ? "i16" : "bf16";
  const std::string keys = "packed/" + (has_unit ? "bf16x2" : on_vectors);
  EXPECT_EQ(kernels_with({F16::format}, 300, relaxed), keys + " packed/bf16");
  const StoreChoice rows{BF16::format, Order<0, 2, 1, 3>::layout};
  const std::string both = "packed/bf16 packed/bf16";
  EXPECT_EQ(kernels_with(rows, 300, fast), has_unit ? both : "packed/f32 packed/bf16");
  EXPECT_EQ(kernels_with(rows, 300, relaxed), has_unit ? both : keys + " packed/bf16");
  if (std::string_view(isa()) != "amx") return;
  for (const Format format : {U8<32>::format, S4<32>::format, Compact3::format}) {
    EXPECT_EQ(kernels_with({format}, 300, fast), "packed/bf16x2 packed/bf16x2");
    EXPECT_EQ(kernels_with({format}, 48, fast).find("packed"), std::string::npos);
  }
}

TEST(Matrix, RelaxedRoundsOnlyWhereThatIsFaster) {
  const bool rounds = std::string_view(isa()) != "generic" && detail::simd::amd_family() != 0x17;
  EXPECT_EQ(kernels_with({F16::format}, 300, relaxed) != "packed/f32 packed/f32", rounds);
}

// With 13 query heads, jobs and panels begin in the middle of a query.
TEST(Matrix, CombinesFeaturesInEveryStore) {
  const Index lengths[] = {200, 70};
  Index seed = 0;
  for (const StoreChoice& store : stores(typical_layouts, 16)) {
    SCOPED_TRACE(store.name());
    Subject subject(any_maker(store, store, ++seed % 2 == 0 && store.layout.tiled ? 16 : 0),
                    {{1, 48, 32}, 13}, {});
    subject.random = Random(to_size(seed));
    subject.reset(2, 200);
    subject.append({{0, 200}, {1, 70}}, subject.new_tokens(270));
    detail::expect_features_work(subject, lengths);
    subject.expect_accurate(0, subject.new_queries(50), {.window = 90, .keep_first = 3});
  }
}

TEST(Matrix, TakesAnyHeadSize) {
  for (const Index dim : {1, 7, 18, 80, 130}) {
    for (const Format format : {F16::format, BF16::format, U8<WholeHead>::format}) {
      for (const Layout& layout : typical_layouts) {
        const StoreChoice store{format, layout};
        SCOPED_TRACE(store.name() + " of " + std::to_string(dim));
        Subject subject = make_subject(store, store, {{1, dim}, 8});
        subject.reset(1, 131);
        subject.append(0, subject.new_tokens(131));
        detail::expect_accurate_with_any_rows(subject, subject.new_queries(8), false);
      }
    }
  }
}

TEST(Matrix, ABadQuerySpoilsOnlyItsOwnRow) {
  for (const StoreChoice& store : stores(std::array{Tiled::layout}, 32)) {
    for (const Options& options : {Options{.causal = false}, relaxed}) {
      Subject subject = make_subject(store, store, {{1, 32}, 1});
      subject.reset(1, 100);
      subject.append(0, subject.new_tokens(100));
      const Tensor good = subject.new_queries(200);
      const Tensor expected = subject.attend(0, good, options);
      for (const std::uint32_t bits : {0x7fc00000U, 0xffffffffU, 0x7f800000U, 0xff800000U}) {
        Tensor queries = good;
        queries.at(7, 0, 31) = __builtin_bit_cast(float, bits);
        Tensor outputs = subject.attend(0, queries, options);
        EXPECT_TRUE(std::ranges::none_of(outputs.row(7, 0), detail::is_finite)) << store.name();
        std::ranges::copy(expected.row(7, 0), outputs.row(7, 0).begin());
        expect_same_bits(outputs, expected);
      }
    }
  }
}

// It lies in their offsets, and costs the stored keys little.
TEST(Matrix, ABiasInEveryChannelCostsNoAccuracy) {
  for (const Format keys : {U8<32>::format, U8<8>::format, U8<ByChannel>::format}) {
    for (const Layout& layout : typical_layouts) {
      const StoreChoice store{keys, layout};
      SCOPED_TRACE(store.name());
      Subject subject = make_subject(store, {F16::format}, {{1, 128}, 64});
      Tokens tokens = subject.new_tokens(400);
      for (float& x : tokens.keys.data) x += 1100;
      subject.reset(1, 400);
      subject.append(0, tokens);
      const Tensor queries = subject.new_queries(1);
      const Tensor exact = subject.attend(0, queries, {.arithmetic = Arithmetic::exact});
      EXPECT_LT(distance_of(subject.attend(0, queries, {}), exact), 1e-3);
    }
  }
}

// Their scales are spread over all four blocks of a tile.
TEST(Matrix, AJobMayEndEarlyInATileOfByChannelKeys) {
  Subject subject = make_subject({U8<ByChannel>::format}, {F16::format}, {{1, 128}, 24});
  subject.reset(1, 140);
  subject.append(0, subject.new_tokens(140));
  subject.expect_accurate(0, subject.new_queries(84));  // the first of seven jobs ends at 68
}

TEST(Matrix, AHiddenValueMayBeTheLargestFloat) {
  Subject subject = make_subject({F32::format}, {F32::format}, {{1, 16}, 8});
  Tokens tokens = subject.new_tokens(20);
  tokens.values.at(19, 0, 3) = 0x1.fffffep127F;
  subject.reset(1, 20);
  subject.append(0, tokens);
  const Tensor outputs =
      subject.attend(0, subject.new_queries(20), {.arithmetic = Arithmetic::relaxed});
  EXPECT_TRUE(std::ranges::all_of(outputs.slice(0, 19).data, detail::is_finite));
}

// In each tile, one key is far ahead and has a value of zero. The output is then the others'
// share alone, each of whose weights is a fifth of an int16 unit.
TEST(Matrix, RelaxedKeepsTheShareOfSmallWeights) {
  Random random(5);
  Tokens tokens{{4096, 1, 2}, random.tensor(4096, 1, 32)};
  for (Index t = 0; t < tokens.size(); ++t) {
    tokens.keys.at(t, 0, 0) = t % 64 == t / 64 ? 17.25F : random.normal() / 2 * detail::log2_e;
    for (float& x : tokens.values.row(t, 0)) x = t % 64 == t / 64 ? 0 : 1 + x / 8;
  }
  for (const Format format : {F16::format, BF16::format, U8<32>::format}) {
    Subject subject = make_subject({F32::format}, {format}, {{1, 2, 32}, 1});
    subject.reset(1, 4096);
    subject.append(0, tokens);
    Options options = relaxed;
    // Scores are then in base 2, and bf16 holds the scaled query and the leading key exactly.
    options.scale = 1 / detail::log2_e;
    const Tensor queries(64, 1, 2, 1);
    const double right =
        detail::reference_attention(queries.slice(0, 1), subject.stored(0), options)[0];
    EXPECT_NEAR(subject.attend(0, queries, options).data[0] / right, 1, 0.02);
  }
}

}  // namespace
}  // namespace kvattn::tests
