// The compact formats' kernels: head sizes, large values, and the bytes that the manual specifies.
#include "support/files.hpp"
#include "support/forgery.hpp"
#include "support/subjects.hpp"

namespace kvattn::tests {
namespace {

TEST(Compact, StoresAndAttendsAtAnyEvenHeadSize) {
  for (const StoreChoice& store : compact_stores) {
    for (const Index dim : {2, 8, 24, 40, 70, 72, 112, 160, 256, 576, 1024}) {
      SCOPED_TRACE(store.name() + " at " + std::to_string(dim));
      Subject subject = make_subject(store, store, {{1, dim}, 5});
      subject.reset(1, 131);
      subject.append(0, subject.new_tokens(131));
      if (dim <= 576) detail::expect_holds_what_was_appended(subject, 0);
      subject.expect_accurate(0, subject.new_queries(3));
    }
  }
}

TEST(Compact, KernelsReadTheCodes) {
  for (const StoreChoice& store : compact_stores) {
    for (const Index dim : {64, 80, 96, 128, 192}) {
      AnyDenseCache cache = make_cache(store, store, {1, dim}, {1, 1, false});
      const Tensor query(1, 1, dim);
      Tensor output = query;
      Plan plan;
      plan.prepare(cache.view(), {{0}}, query, output, {.causal = false});
      EXPECT_EQ(plan.key_kernels() + " " + plan.value_kernels(), "tiled/i8 tiled/i16");
    }
  }
}

// The first 2 * dim tokens have the signs of each row of the rotation, and their opposites.
TEST(Compact, TheLargestHalvesDoNotOverflow) {
  for (const StoreChoice& store : compact_stores) {
    for (const Index dim : {64, 80, 96}) {
      SCOPED_TRACE(store.name() + " at " + std::to_string(dim));
      Tensor units(dim, 1, dim);
      for (Index d = 0; d < dim; ++d) units.at(d, 0, d) = 1;
      const Tensor columns = detail::rotated(units);
      Tensor large(320, 1, dim);
      for (Index i = 0; i < 320 * dim; ++i) {
        const float sign =
            columns.at(i % dim, 0, i / dim / 2 % dim) * (i / dim % 2 == 0 ? 1.F : -1.F);
        large.data[to_size(i)] = std::copysign(65504.0F, sign);
      }
      Subject subject = make_subject(store, store, {{1, dim}, 4});
      subject.reset(1, 320);
      subject.append(0, {large, large});
      detail::expect_holds_what_was_appended(subject, 0);
      subject.expect_accurate(0, subject.new_queries(4), {.scale = 1e-6F});

      std::vector<Half> halves(large.data.size());
      subject.cache().read(0, 0, rows(halves.data(), 320, 1, dim), {});
      for (const Half x : halves) ASSERT_TRUE(detail::is_finite(static_cast<float>(x)));
    }
  }
}

/// A compact body in a prompt file of one head of 128 dims, read by the manual's formulas alone.
struct CompactBody {
  const char* start;
  Index bits;
  bool keys;

  Index code_bytes() const { return 256 * bits; }
  Index block_bytes() const { return code_bytes() + 128; }

  int element(Index block, Index i) const {
    const auto byte = [&](Index at) {
      return static_cast<unsigned char>(start[block * block_bytes() + at]);
    };
    if (bits == 4) return byte(i);
    if (i < 768) return byte(i) & 0x77;
    int gathered = 0;
    for (int k = 0; k < 3; ++k) gathered |= (byte(k * Index{256} + i - 768) >> 3 & 0x11) << k;
    return gathered;
  }

  float number(Index plane, Index t, Index d) const {
    const Index block = keys ? t / 64 * 4 + d / 16 % 4 : t / 16;
    const Index index = (plane * 2 + d / 64) * 16 + (keys ? d : t) % 16;
    Half half;
    std::memcpy(&half.bits, start + block * block_bytes() + code_bytes() + 2 * index, 2);
    return static_cast<float>(half);
  }

  float rotated_value(Index t, Index d) const {
    const Index group = keys ? 128 : 64;
    const Index c = d / group * group / 2 + d % (group / 2);
    const int both = element(
        t / 16, keys ? 64 * (c / 4) + 4 * (t % 16) + c % 4 : 256 * (t % 16 / 4) + 4 * c + t % 4);
    const int code = d % group < group / 2 ? both % 16 : both / 16;
    return static_cast<float>(code) * number(0, t, d) + number(1, t, d);
  }
};

TEST(Compact, APromptFileHoldsWhatTheManualSays) {
  const Folder folder;
  const Tokens tokens = Random(10).tokens(270, {1, 128});
  for (const StoreChoice& store : compact_stores) {
    AnyDenseCache cache = make_cache(store, store, {1, 128}, {1, 270, false});
    append(cache, 0, tokens);
    save_prompt(folder / "a", {cache}, 0);
    const std::string file = read_file(folder / "a");
    const Index bits = detail::stated(store.format.precision).bits;
    EXPECT_EQ(number_at(file, 8), 3);
    EXPECT_EQ(number_at(file, 48 + 2 * 8), bits == 4 ? 7 : 8);
    EXPECT_EQ(number_at(file, 48 + 3 * 8), -1);

    constexpr Index f16_block = Index{16} * 128 * 2;
    const Tokens held = stored(cache.view(), 0, {0, 192});
    const char* head = &file[256];
    for (const bool keys : {true, false}) {
      const CompactBody body{head + f16_block, bits, keys};
      const Tensor expected = detail::rotated(keys ? held.keys : held.values);
      for (Index i = Index{16} * 128; i < Index{192} * 128; ++i) {
        ASSERT_NEAR(body.rotated_value(i / 128, i % 128), expected.data[to_size(i)], 1e-6);
      }
      head = body.start + 16 * body.block_bytes() + 9 * f16_block;  // the tail is from 128 to 270
    }
    EXPECT_EQ(head + 8, file.data() + file.size());
  }
}

}  // namespace
}  // namespace kvattn::tests
