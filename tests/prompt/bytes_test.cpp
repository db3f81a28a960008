// The bytes of a prompt file are those that the manual specifies, on every instruction set.
#include "support/files.hpp"
#include "support/forgery.hpp"
#include "support/subjects.hpp"

namespace kvattn::tests {
namespace {

std::uint64_t checksum_of(const std::string& bytes, std::size_t piece = 1000) {
  detail::Checksum checksum;
  for (std::size_t at = 0; at < bytes.size(); at += piece) {
    checksum.add(std::as_bytes(std::span(bytes).subspan(at, std::min(piece, bytes.size() - at))));
  }
  return checksum.value();
}

TEST(Checksum, IsXxh64InPiecesOfAnySize) {
  // The values are those of the xxHash library.
  EXPECT_EQ(checksum_of(""), 0xef46db3751d8e999);
  EXPECT_EQ(checksum_of("abc"), 0x44bc2cf5ad770999U);
  std::string bytes;
  for (int i = 0; i < 239; ++i) bytes += static_cast<char>(i);
  for (const std::size_t piece : {1U, 7U, 32U, 33U, 100U, 239U}) {
    EXPECT_EQ(checksum_of(bytes, piece), 0xa08803b2cdf37175U) << piece;
  }
}

/// Decodes a value from a block of 16 tokens, by the manual's formulas alone.
float value_in_block(const char* block, Precision precision, bool keys, Index dim, Index group,
                     Index token, Index d) {
  const detail::StatedFormat format = detail::stated(precision);
  const Index columns = dim / per_cell(precision);
  const Index half = group / per_cell(precision);
  const Index column = d / group * half + d % half;
  if (!format.scaled()) {
    const Index cell = keys ? column * 16 + token : token * columns + column;
    const auto load = [&](auto number) {
      std::memcpy(&number, block + to_size(cell) * sizeof number, sizeof number);
      return static_cast<float>(number);
    };
    if (precision == Precision::f32) return load(0.0F);
    return precision == Precision::f16 ? load(Half{}) : load(BFloat16{});
  }
  const Index cell = keys ? (column / 4 * 16 + token) * 4 + column % 4
                          : (token / 4 * columns + column) * 4 + token % 4;
  int code = static_cast<unsigned char>(block[cell]);
  if (format.bits == 4) code = d % group < half ? code % 16 : code / 16;
  if (precision == Precision::s8 && code > 127) code -= 256;
  if (precision == Precision::s4) code -= 8;
  const auto number = [&](Index plane) {
    const Index codes = 16 * (keys ? (columns + 3) / 4 * 4 : columns);
    Half result;
    std::memcpy(&result.bits, block + codes + 2 * ((plane * dim + d) / group * 16 + token), 2);
    return static_cast<float>(result);
  };
  return static_cast<float>(code) * number(0) + (format.offset ? number(1) : 0);
}

TEST(PromptFile, HoldsWhatTheManualSays) {
  const Folder folder;
  const Shape shape{2, 18};
  const Tokens tokens = Random(10).tokens(21, shape);
  for (const StoreChoice& store : stores(typical_layouts, 6)) {
    SCOPED_TRACE(store.name());
    AnyDenseCache cache = make_cache(store, store, shape, {1, 21});
    append(cache, 0, tokens);
    save_prompt(folder / "a", {cache}, 0, {"abc", std::array{5, 6}, 77});
    const std::string file = read_file(folder / "a");
    EXPECT_EQ(with_checksums(file), file);
    EXPECT_EQ(file.substr(0, 8), "\x89KVATTN\n");
    const detail::StatedFormat format = detail::stated(store.format.precision);
    const auto code = static_cast<Index>(store.format.precision);
    const Index group = format.scaled() ? 6 : 18;
    const Index never = Index{1} << 56;
    std::vector<Index> numbers;
    for (std::size_t at = 8; at < 248; at += at == 32 ? 16 : 8) {
      numbers.push_back(number_at(file, at));
    }
    EXPECT_EQ(numbers, (std::vector<Index>{3,     1,  3, 2, 2, 18,    code,  group, 18, code,
                                           group, 21, 0, 0, 0, never, never, 0,     0,  0,
                                           0,     0,  0, 0, 0, 0,     0,     0,     77}));
    EXPECT_EQ(file.substr(248, 11), std::string("\5\0\0\0\6\0\0\0abc", 11));

    const char* section = &file[267];
    const Tokens held = stored(cache.view(), 0, {0, 21});
    for (const bool keys : {true, false}) {
      const Index columns = 18 / per_cell(store.format.precision);
      const Index bytes = 16 * (keys && format.scaled() ? (columns + 3) / 4 * 4 : columns) *
                              ((format.bits + 7) / 8) +
                          (format.scaled() ? 96 : 0) + (format.offset ? 96 : 0);
      for (Index i = 0; i < Index{32} * 2 * 18; ++i) {
        const Index token = i / 36;
        const Index head = i / 18 % 2;
        ASSERT_EQ(value_in_block(section + (token / 16 * 2 + head) * bytes, store.format.precision,
                                 keys, 18, group, token % 16, i % 18),
                  token < 21 ? (keys ? held.keys : held.values).data[to_size(i)] : 0);
      }
      section += 4 * bytes;
    }
    EXPECT_EQ(section + 8, file.data() + file.size());
  }
}

TEST(PromptFile, HoldsByChannelKeysAsTheManualSays) {
  const Folder folder;
  const Tokens tokens = Random(10).tokens(133, {1, 80});
  AnyDenseCache cache = make_cache({U8<ByChannel>::format}, {F32::format}, {1, 80}, {1, 133});
  append(cache, 0, tokens);
  save_prompt(folder / "a", {cache}, 0);
  const std::string file = read_file(folder / "a");
  EXPECT_EQ(number_at(file, 48 + 3 * 8), -2);

  constexpr Index codes = Index{16} * 80;
  constexpr Index block = codes + Index{2} * 2 * 32;
  const char* const body = &file[256];
  const Tensor held = stored(cache.view(), 0, {0, 133}).keys;
  for (Index i = 0; i < Index{128} * 80; ++i) {
    const Index t = i / 80;
    const Index d = i % 80;
    const auto number = [&](Index plane) {
      const char* const halves = body + (t / 64 * 4 + d / 16 % 4) * block + codes + plane * 64;
      Half result;
      std::memcpy(&result.bits, halves + 2 * (d / 64 * 16 + d % 16), 2);
      return static_cast<float>(result);
    };
    const auto code =
        static_cast<unsigned char>(body[t / 16 * block + 64 * (d / 4) + 4 * (t % 16) + d % 4]);
    ASSERT_EQ(static_cast<float>(code) * number(0) + number(1), held.at(t, 0, d));
  }
  const char* const tail = body + 8 * block;
  for (Index i = Index{64} * 80; i < Index{133} * 80; ++i) {
    ASSERT_EQ(value_in_block(tail + (i / 80 - 64) / 16 * 2 * codes, Precision::f16, true, 80, 80,
                             i / 80 % 16, i % 80),
              static_cast<float>(Half(tokens.keys.data[to_size(i)])));
  }
  EXPECT_EQ(tail + codes * 5 * 2 + codes * 9 * 4 + 8, file.data() + file.size());
}

static_assert(static_cast<int>(Precision::f32) == 0 && static_cast<int>(Precision::f16) == 1 &&
                  static_cast<int>(Precision::bf16) == 2 && static_cast<int>(Precision::u8) == 3 &&
                  static_cast<int>(Precision::s8) == 4 && static_cast<int>(Precision::u4) == 5 &&
                  static_cast<int>(Precision::s4) == 6,
              "prompt files hold these numbers");

TEST(PromptFile, LoadsWideHeadsIntoRowsWithoutLoss) {
  const Folder folder;
  const Shape shape{2, 128};
  for (const StoreChoice& store : stores(std::array{Order<0, 1, 2, 3>::layout})) {
    AnyDenseCache saved = make_cache({store.format}, {store.format}, shape, {1, 37});
    AnyDenseCache loaded = make_cache(store, store, shape, {1, 37});
    append(saved, 0, Random(3).tokens(37, shape));
    save_prompt(folder / "a", {saved}, 0);
    load_prompt(folder / "a", {loaded}, 0);
    expect_same_bits(stored(loaded.view(), 0, {0, 37}), stored(saved.view(), 0, {0, 37}));
  }
}

}  // namespace
}  // namespace kvattn::tests
