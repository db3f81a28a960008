// Attention on the tiles: which calls use them, what they leave, and shapes that do not fill them.
#include "by_hand.hpp"
#include "support/own_store.hpp"
#include "watched_packing.hpp"

namespace kvattn::tests::amx {
namespace {

using detail::Side;

constexpr Arithmetic unit_arithmetics[] = {Arithmetic::fast, Arithmetic::relaxed};

Subject holding(Index tokens, Format format, const testing::Layer& layer,
                detail::ExecutorRef executor = {}) {
  static_cast<void>(isa());  // so that no count has the check's instructions
  Subject subject = make_subject({format}, {format}, layer, executor);
  subject.reset(1, tokens);
  subject.append(0, subject.new_tokens(tokens));
  return subject;
}

/// The stores, the queries and the outputs each end at a guard page.
void expect_right_within_its_memory(const StoreChoice& store, Index dim, Index rows, Index tokens) {
  Subject subject = make_subject(store, store, {{2, dim}, 2});
  subject.reset(1, tokens);
  subject.append(0, subject.new_tokens(tokens));
  const Tokens& given = subject.appended(0);
  const OwnStore keys(store, tokens, dim);
  const OwnStore values(store, tokens, dim);
  const Index lengths[] = {0, tokens};
  const WritableCacheView view{keys.view, values.view, lengths};
  write(view, 1, 0, given.keys, given.values);

  const Tensor queries = subject.new_queries(rows);
  const Guarded in(4 * std::ssize(queries.data));
  const Guarded out(4 * std::ssize(queries.data));
  auto* const from = reinterpret_cast<float*>(in.data());
  auto* const to = reinterpret_cast<float*>(out.data());
  std::ranges::copy(queries.data, from);
  const std::vector<double> ideal = detail::reference_attention(queries, given, {.causal = false});
  const std::vector<double> of_stored =
      detail::reference_attention(queries, subject.stored(0), {.causal = false});
  for (const Arithmetic arithmetic : unit_arithmetics) {
    const Counts run = counts_of([&] {
      attend(view, 1, kvattn::rows(from, rows, 2, dim), kvattn::rows(to, rows, 2, dim),
             {.causal = false, .arithmetic = arithmetic});
    });
    detail::Accuracy accuracy;
    accuracy.add({to, queries.data.size()}, ideal, of_stored);
    subject.expect_accurate(accuracy, arithmetic);
    // In this order tiles are decoded to float32, which `fast` must not round.
    const bool is_stored_bf16 =
        store.format.precision == Precision::bf16 && store.layout.order[3] != 2;
    if (is_stored_bf16 || arithmetic == Arithmetic::relaxed) {
      EXPECT_GT(run.bf16_products, 0);
    }
  }
}

TEST(Amx, TakesRowsTokensAndHeadSizesThatDoNotFillATile) {
  constexpr Index row_counts[] = {65, 79, 80, 81, 95, 96, 97};
  constexpr Index lengths[] = {17, 31, 33, 63, 130};
  std::size_t turn = 0;
  for (const Index dim : {1, 8, 16, 31, 33, 48, 72, 80, 112}) {
    for (const Format format : {BF16::format, F16::format, U8<WholeHead>::format}) {
      for (const Layout& layout : std::span(typical_layouts).subspan(1)) {
        const StoreChoice store{format, layout};
        const Index rows = row_counts[++turn % 7];
        const Index tokens = lengths[turn % 5];
        SCOPED_TRACE(::testing::Message() << store.name() << ", dim " << dim << ", " << rows
                                          << " rows, " << tokens << " tokens");
        expect_right_within_its_memory(store, dim, rows, tokens);
      }
    }
  }
}

TEST(Amx, Int8TakesRowsAndHeadSizesThatDoNotFillATile) {
  for (const auto& [dim, rows] : {std::pair{16, 65}, {48, 81}, {80, 95}, {144, 97}}) {
    for (const Format format : {F16::format, U8<WholeHead>::format}) {
      SCOPED_TRACE(dim);
      Subject subject = holding(500, format, {{1, dim}, 1});
      const Tensor queries = subject.new_queries(rows);
      const Counts run = counts_of(
          [&] { subject.expect_accurate(0, queries, {.arithmetic = Arithmetic::relaxed}); });
      EXPECT_GT(run.int8_products, 0);
    }
  }
}

TEST(Amx, ServesLatentAttention) {
  for (const Format format : {BF16::format, U8<32>::format}) {
    const Layout layout = Order<0, 2, 1, 3>::layout;
    Subject subject = make_subject({format, layout}, {format, layout, true}, {{1, 576, 512}, 128});
    subject.reset(1, 150);
    subject.append(0, subject.new_tokens(150));
    const Tensor query = subject.new_queries(1);
    EXPECT_GT(counts_of([&] { subject.expect_accurate(0, query); }).bf16_products, 0);
  }
}

TEST(Amx, FewRowsAndExactArithmeticRunNoTileInstruction) {
  for (const StoreChoice& store : stores(std::array{Tiled::layout})) {
    SCOPED_TRACE(store.name());
    Subject subject = holding(600, store.format, {{2, 64}, 16});
    const Counts run = counts_of([&] {
      for (const Arithmetic arithmetic : unit_arithmetics) {
        subject.attend(0, subject.new_queries(1), {.arithmetic = arithmetic});
        subject.attend(0, subject.new_queries(7), {.arithmetic = arithmetic});
      }
      subject.attend(0, subject.new_queries(30), {.arithmetic = Arithmetic::exact});
    });
    EXPECT_EQ(run.instructions, 0);
  }
}

// Tile 2 is unused, and tile 3 has a shape that can be configured but neither loaded nor stored.
TEST(Amx, LeavesAnotherUsersConfigurationAndData) {
  Subject subject = holding(400, F16::format, {{1, 64}, 4});
  const Tensor queries = subject.new_queries(20);
  const Options relaxed{.arithmetic = Arithmetic::relaxed};
  const Tensor alone = subject.attend(0, queries, relaxed);
  const Config config{
      .palette = 1, .bytes = {64, 32, 0, 6, 4, 64, 12, 64}, .rows = {16, 8, 0, 2, 1, 3, 16, 16}};
  const auto contents = [] {
    return std::array{stored_tile<0>(), stored_tile<1>(), stored_tile<4>(),
                      stored_tile<5>(), stored_tile<6>(), stored_tile<7>()};
  };
  configure(config);
  [&]<int... T>(std::integer_sequence<int, T...>) { (load_tile<T>(numbered(1000 * T + 1)), ...); }
  (std::integer_sequence<int, 0, 1, 4, 5, 6, 7>{});
  const auto before = contents();
  const Counts run =
      counts_of([&] { expect_same_bits(subject.attend(0, queries, relaxed), alone); });
  EXPECT_GT(run.bf16_products, 0);
  EXPECT_EQ(current_config(), config);
  EXPECT_EQ(contents(), before);
  release();
}

TEST(Amx, AThreadWithoutAConfigurationStaysSo) {
  Subject subject = holding(100, BF16::format, {{1, 64}, 4});
  EXPECT_GT(counts_of([&] { subject.attend(0, subject.new_queries(20)); }).bf16_products, 0);
  EXPECT_EQ(current_config(), Config{});
}

TEST(Amx, GivesTheSameBitsOnAnyThreads) {
  for (const Format format : {BF16::format, U8<32>::format}) {
    for (const Index count : {17, 170}) {  // one job whose keys are split, and several jobs
      for (const Arithmetic arithmetic : unit_arithmetics) {
        const auto outputs = [&](int threads) {
          const Threads pool{threads};
          Subject subject = holding(count < 100 ? 4200 : 1300, format, {{1, 32}, 4}, pool);
          return subject.attend(0, subject.new_queries(count), {.arithmetic = arithmetic});
        };
        const Tensor serial = outputs(1);
        for (const int threads : {2, 5}) expect_same_bits(outputs(threads), serial);
      }
    }
  }
}

// Two jobs, each of 576 rows as in a long prompt, read 20 tiles.
TEST(Amx, AJobPacksEachTileOnce) {
  constexpr Index tiles = 20;
  for (const Format format : {BF16::format, U8<32>::format}) {
    Subject subject = holding(64 * tiles, format, {{1, 64}, 4});
    const Tensor queries = subject.new_queries(2 * 144);
    Tensor outputs = subject.new_outputs(queries.tokens);
    for (const Arithmetic arithmetic : unit_arithmetics) {
      CacheView view = subject.cache().view();
      Index keys = 0;
      Index values = 0;
      const WatchedPacking<Side::keys> of_keys(view, [&] { ++keys; });
      const WatchedPacking<Side::values> of_values(view, [&] { ++values; });
      const Counts run = counts_of(
          [&] { attend(view, 0, queries, outputs, {.causal = false, .arithmetic = arithmetic}); });
      EXPECT_EQ(keys, 2 * tiles);
      EXPECT_EQ(values, 2 * tiles);
      if (arithmetic == Arithmetic::relaxed) continue;
      const Index multiply_adds = 2 * 576 * 64 * tiles * (64 + 64);
      EXPECT_EQ(run.bf16_products,
                (format.precision == Precision::bf16 ? 1 : 3) * multiply_adds / (16 * 16 * 32));
    }
  }
}

}  // namespace
}  // namespace kvattn::tests::amx
