// The kernels that encode, decode and convert, each against a scalar statement of its formula.
#include <cmath>

#include "kernel/rotation.hpp"
#include "support/subjects.hpp"

namespace kvattn::tests::codecs {
namespace {

using detail::Planes;
using detail::Row;
using detail::Side;
using Bytes = std::vector<std::byte>;

constexpr std::byte untouched{0xa5};
constexpr Precision elements[] = {Precision::f32, Precision::f16, Precision::bf16};

template <class T>
T get(const std::byte* from) {
  T x;
  std::memcpy(static_cast<void*>(&x), from, sizeof x);
  return x;
}

float load(Precision type, const std::byte* from) {
  if (type == Precision::f16) return static_cast<float>(get<Half>(from));
  return type == Precision::f32 ? get<float>(from) : static_cast<float>(get<BFloat16>(from));
}

/// Rounds to the type, and returns what the cell then holds.
float store(Precision type, std::byte* to, float x) {
  const auto put = [&](auto cell) { std::memcpy(to, &cell, sizeof cell); };
  if (type == Precision::f32) put(x);
  if (type == Precision::f16) put(Half(x));
  if (type == Precision::bf16) put(BFloat16(x));
  return load(type, to);
}

float to_half(float x) { return static_cast<float>(Half(x)); }

/// The nearest half that is at least as far from zero as x, or else at most as far.
float to_half(float x, bool outward) {
  Half half(x);
  const float excess = std::abs(static_cast<float>(half)) - std::abs(x);
  if (outward && excess < 0) ++half.bits;
  if (!outward && excess > 0) --half.bits;
  return static_cast<float>(half);
}

/// Random rows in the caller's memory, with `step` elements from one dim to the next.
struct Source {
  Precision type;
  Index stride;
  Index row_stride;
  Bytes bytes;

  Source(Precision precision, Index step, Index count, Index dim)
      : type(precision),
        stride(step * detail::element_bytes(type)),
        row_stride((dim + 3) * stride),
        bytes(to_size(count * row_stride), untouched) {
    Random random(to_size(dim));
    for (Index i = 0; i < count * dim; ++i) store(type, cell(i / dim, i % dim), random.normal());
  }

  std::byte* cell(Index r, Index d) { return &bytes[to_size(r * row_stride + d * stride)]; }
  float at(Index r, Index d) { return load(type, cell(r, d)); }
  Row row(Index r) { return {cell(r, 0), type, stride}; }
};

template <class Check>
void for_sources(Index count, Index dim, Check check) {
  for (const Precision type : elements) {
    for (const Index step : {1, 2}) {
      SCOPED_TRACE(detail::join({"type ", static_cast<int>(type), ", step ", step, ", dim ", dim}));
      check(Source(type, step, count, dim));
    }
  }
}

/// value = level * scale + offset, as scale.hpp chooses them for values from `low` to `high`.
struct Grid {
  float scale = 0;
  float offset = 0;

  static Grid fit(Precision precision, float low, float high) {
    const detail::StatedFormat& format = detail::stated(precision);
    const float offset = format.offset ? to_half(low, low < 0) : 0;
    float extreme = format.offset ? high - offset : std::max(-low, high);
    if (precision == Precision::s4 && std::abs(low) < std::abs(high)) extreme = -extreme;
    return {to_half(extreme / format.steps, true), offset};
  }
};

/// A tile of one side, whose cells the test reads and writes one at a time.
struct Tile {
  Precision precision;
  detail::PlacedStore placed;
  Bytes bytes;
  detail::StoreView view;
  const detail::Geometry& geometry = view.geometry();

  Tile(const StoreChoice& choice, Side side, Index heads, Index dim)
      : precision(choice.format.precision),
        placed(choice.spec(), side, 1, 64, heads, dim),
        bytes(to_size(placed.bytes() + 64), untouched),  // kernels may read a vector too far
        view(placed.view_at(bytes.data())) {}

  Planes token(Index t, Index head = 0) const { return token_at(view, 0, t, head); }
  std::array<Planes, 4> blocks() const { return {token(0), token(16), token(32), token(48)}; }

  std::byte* cell(Index t, Index head, Index d) const {
    return token(t, head).codes +
           detail::column_offset(geometry, d / geometry.group, d % geometry.columns);
  }
  int shift(Index d) const { return d % geometry.group < geometry.columns ? 0 : 4; }

  /// Where a dim's scale and offset lie, by channel or by token.
  Planes grid_at(Index t, Index head, Index d, bool by_channel) const {
    if (by_channel) return detail::moved(token(d / 16 % 4 * 16), 0, (d / 64 * 16 + d % 16) * 2);
    return detail::moved(token(t, head), 0, d / geometry.group * geometry.scale_group_stride);
  }

  /// Stores a value's code and its grid, and returns what they decode to.
  float put(Index t, Index head, Index d, float x, Grid grid) const {
    const detail::StatedFormat& format = detail::stated(precision);
    const Planes at = grid_at(t, head, d, view.info->by_channel());
    store(Precision::f16, at.scales, grid.scale);
    if (format.offset) store(Precision::f16, at.offsets, grid.offset);
    const int codes = 1 << format.bits;
    const int lowest = format.offset ? 0 : -codes / 2;
    const int level = std::clamp(static_cast<int>(std::nearbyint((x - grid.offset) / grid.scale)),
                                 lowest, lowest + codes - 1);
    const int code = precision == Precision::s8 ? level & 255 : level - lowest;
    std::byte& both = *cell(t, head, d);
    both &= ~static_cast<std::byte>((codes - 1) << shift(d));
    both |= static_cast<std::byte>(code << shift(d));
    return static_cast<float>(level) * grid.scale + grid.offset;
  }

  void encode_tile(Source& from, bool again) const {
    Row rows[64];
    for (Index t = 0; t < 64; ++t) rows[t] = from.row(t);
    view.kernels->encode_tile(geometry, rows, blocks().data(), again);
  }

  /// For a format whose stripe is a tile, or for a token of the first block.
  std::vector<float> decode(Index t, Index head = 0) const {
    std::vector<float> values(to_size(geometry.dim));
    const Planes all[] = {token(0, head), token(16, head), token(32, head), token(48, head)};
    view.kernels->decode(geometry, all, t, detail::float_row(values.data()));
    return values;
  }
};

template <class Value>
Grid fit_to(Precision precision, Index count, Value value) {
  float low = value(0);
  float high = low;
  for (Index i = 1; i < count; ++i) {
    low = std::min(low, value(i));
    high = std::max(high, value(i));
  }
  return Grid::fit(precision, low, high);
}

/// Encodes token 6 in all heads but the first and the last, and expects no other byte to change.
void check_by_token(const StoreChoice& choice, Side side, Index dim, Source from) {
  constexpr Index heads = 5;
  const Tile tile(choice, side, heads + 2, dim);
  const Tile expected(choice, side, heads + 2, dim);
  const detail::Addressing& strides = tile.view.addressing;
  tile.view.kernels->encode(tile.geometry, {from.row(0), tile.token(6, 1), heads, from.row_stride,
                                            strides.codes.head, strides.scales.head});
  const Index group = tile.geometry.group;
  for (Index h = 0; h < heads; ++h) {
    std::vector<float> values;
    Grid grid;
    for (Index d = 0; d < dim; ++d) {
      if (!detail::stated(tile.precision).scaled()) {
        values.push_back(store(tile.precision, expected.cell(6, 1 + h, d), from.at(h, d)));
        continue;
      }
      if (d % group == 0) {
        grid = fit_to(tile.precision, group, [&](Index i) { return from.at(h, d + i); });
      }
      values.push_back(expected.put(6, 1 + h, d, from.at(h, d), grid));
    }
    ASSERT_EQ(expected.decode(6, 1 + h), values);
  }
  ASSERT_TRUE(tile.bytes == expected.bytes);
}

TEST(Codec, ByToken) {
  for (const Precision precision : all_precisions()) {
    // Whole vectors, in more groups than a vector has lanes; and parts of vectors and of quads.
    for (const auto& [dim, group] : {std::pair<Index, Index>(128, 32), {30, 6}, {44, 44}}) {
      for (const Layout& layout : typical_layouts) {
        const StoreChoice choice{{precision, group}, layout};
        SCOPED_TRACE(choice.name());
        for_sources(5, dim, [&, dims = dim](const Source& from) {
          check_by_token(choice, Side::keys, dims, from);
          if (choice.layout.tiled) check_by_token(choice, Side::values, dims, from);
        });
      }
    }
  }
}

void check_by_channel(const StoreChoice& choice, Index dim, Source from) {
  const Tile tile(choice, Side::keys, 1, dim);
  const Tile expected(choice, Side::keys, 1, dim);
  tile.encode_tile(from, /*again=*/false);
  Tensor values(64, 1, dim);
  for (Index d = 0; d < dim; ++d) {
    const auto value = [&](Index t) { return to_half(from.at(t, d)); };
    const Grid grid = fit_to(tile.precision, 64, value);
    for (Index t = 0; t < 64; ++t) values.at(t, 0, d) = expected.put(t, 0, d, value(t), grid);
  }
  ASSERT_TRUE(tile.bytes == expected.bytes);
  for (Index t = 0; t < 64; ++t) ASSERT_EQ(expected.decode(t), values.slice(t, 1).data);
}

TEST(Codec, ByChannel) {
  for (const Format format : {U8<ByChannel>::format, U4<ByChannel>::format}) {
    for (const Layout& layout : typical_layouts) {
      const StoreChoice choice{format, layout};
      SCOPED_TRACE(choice.name());
      check_by_channel(choice, 96, Source(Precision::f32, 1, 64, 96));
      check_by_channel(choice, 22, Source(Precision::f16, 2, 64, 22));
    }
  }
}

TEST(Codec, KeysThatAreEncodedAgainLieOnNestedGrids) {
  Source from(Precision::f16, 1, 64, 22);
  const Tile tile({U4<ByChannel>::format}, Side::keys, 1, 22);
  tile.encode_tile(from, /*again=*/true);
  for (Index d = 0; d < 22; ++d) {
    const Planes at = tile.grid_at(0, 0, d, /*by_channel=*/true);
    const float scale = load(Precision::f16, at.scales);
    EXPECT_EQ(scale, std::ldexp(1.0F, std::ilogb(scale)));
    EXPECT_EQ(std::fmod(load(Precision::f16, at.offsets), scale), 0);
    EXPECT_LE(scale,
              2.2F * fit_to(Precision::u4, 64, [&](Index t) { return from.at(t, d); }).scale);
    for (Index t = 0; t < 64; ++t) {
      ASSERT_NEAR(tile.decode(t)[to_size(d)], from.at(t, d), scale / 2);
    }
  }
}

/// R S of rotation.hpp, as [row][column].
std::vector<float> rotation_matrix(Index dim) {
  const Index m = dim / (dim & -dim);
  std::vector<float> matrix;
  for (Index i = 0; i < dim * dim; ++i) {
    matrix.push_back(
        static_cast<float>(tests::rotated(dim, i / dim, i % dim) / static_cast<double>(m)));
  }
  return matrix;
}

/// A compact code, of which 3-bit ones lie as the top of three_bits.hpp says.
int compact_code(const Tile& tile, Index t, Index d) {
  const std::byte* const block = tile.token(t / 16 * 16).codes;
  const Index i = tile.cell(t, 0, d) - block;
  const auto nibble = [&](Index at) {
    return std::to_integer<int>(block[at]) >> tile.shift(d) & 15;
  };
  if (tile.precision == Precision::compact4) return nibble(i);
  const Index quarter = detail::tiled_code_bytes(tile.geometry) / 3;
  if (i < 3 * quarter) return nibble(i) & 7;
  return nibble(i - 3 * quarter) >> 3 | nibble(i - 2 * quarter) >> 3 << 1 |
         nibble(i - quarter) >> 3 << 2;
}

void check_compact(const StoreChoice& choice, Side side, Index dim) {
  Source from(Precision::f16, 1, 64, dim);
  const Tile tile(choice, side, 1, dim);
  tile.encode_tile(from, /*again=*/false);
  const std::vector<float> matrix = rotation_matrix(dim);
  Tensor rotated(64, 1, dim);  // R S x / D
  for (Index t = 0; t < 64; ++t) {
    const std::span<float> to = rotated.row(t, 0);
    for (Index j = 0; j < dim; ++j) {
      const float x = from.at(t, j) / static_cast<float>(dim);
      for (Index d = 0; d < dim; ++d) to[to_size(d)] += matrix[to_size(d * dim + j)] * x;
    }
  }
  const bool keys = side == Side::keys;
  const Index group = tile.geometry.group;
  const Index m = dim / (dim & -dim);
  for (const Index t : {0, 13, 30, 47, 63}) {
    std::vector<float> plain(to_size(dim));  // m S R stored
    for (Index d = 0; d < dim; ++d) {
      const Grid grid = fit_to(tile.precision, keys ? 64 : group, [&](Index i) {
        return keys ? rotated.at(i, 0, d) : rotated.at(t, 0, d / group * group + i);
      });
      // The sums here are in another order, which may tip a scale or an offset to the next half.
      const Planes at = tile.grid_at(t, 0, d, keys);
      const float scale = load(Precision::f16, at.scales);
      const float offset = load(Precision::f16, at.offsets);
      ASSERT_NEAR(scale, grid.scale, 1e-3);
      ASSERT_NEAR(offset, grid.offset, 2e-3);
      const float value = static_cast<float>(compact_code(tile, t, d)) * scale + offset;
      ASSERT_NEAR(value, rotated.at(t, 0, d), scale / 2 + 1e-6F);
      for (Index j = 0; j < dim; ++j) {
        plain[to_size(j)] += static_cast<float>(m) * matrix[to_size(d * dim + j)] * value;
      }
    }
    const std::vector<float> decoded = tile.decode(t);
    for (std::size_t d = 0; d < plain.size(); ++d) ASSERT_NEAR(decoded[d], plain[d], 1e-5);
  }
}

TEST(Codec, CompactFormatsAndTheirRotation) {
  for (const StoreChoice& choice : compact_stores) {
    for (const Index dim : {4, 10, 40, 96, 128}) {
      SCOPED_TRACE(choice.name() + " at " + std::to_string(dim));
      check_compact(choice, Side::keys, dim);
      check_compact(choice, Side::values, dim);
    }
  }
}

TEST(Codec, UntilingPutsEachTokensCellsSideBySide) {
  for (const Precision precision : all_precisions()) {
    for (const Side side : {Side::keys, Side::values}) {
      for (const Index dim : {256, 6}) {
        Tile tile({{precision, WholeHead}}, side, 1, dim);
        Random random(1);
        for (std::byte& x : tile.bytes) x = static_cast<std::byte>(random.between(0, 255));
        const Index size = tile.geometry.packing.cell_bytes();
        const Index stride = tile.geometry.columns * size + 5;
        Bytes plain(to_size(16 * stride), untouched);
        Bytes expected = plain;
        const bool is_whole_vectors = dim == 256;
        for (Index i = 0; is_whole_vectors && i < 16 * tile.geometry.columns; ++i) {
          std::memcpy(&expected[to_size(i % 16 * stride + i / 16 * size)],
                      tile.cell(i % 16, 0, i / 16), to_size(size));
        }
        EXPECT_EQ(detail::kernels().untile(tile.geometry, tile.bytes.data(), plain.data(), stride),
                  is_whole_vectors);
        EXPECT_TRUE(plain == expected) << tile.view.info->name << " at " << dim;
      }
    }
  }
}

void check_conversions(Index dim, Source rows) {
  constexpr Index stride = 64;
  constexpr float factors[] = {0.3F, -7};
  std::byte* const starts[] = {rows.cell(1, 0), rows.cell(0, 0)};
  const detail::RowList list{starts, 2, rows.type, rows.stride};
  std::vector<float> floats(2 * stride, 9);
  std::vector<float> loaded = floats;
  Source stored = rows;
  for (Index r = 0; r < 2; ++r) {
    for (Index d = 0; d < detail::round_up(dim, detail::kernels().lanes); ++d) {
      const float x = loaded[to_size(r * stride + d)] = d < dim ? 1.7F * rows.at(1 - r, d) : 0;
      if (d < dim) store(rows.type, stored.cell(1 - r, d), factors[r] * x);
    }
  }
  detail::kernels().load_rows(list, dim, 1.7F, floats.data(), stride);
  ASSERT_EQ(floats, loaded);
  detail::kernels().store_rows(floats.data(), stride, dim, factors, list);
  ASSERT_TRUE(rows.bytes == stored.bytes);
}

TEST(Codec, RowsAreScaledAsTheyAreLoadedAndStored) {
  for (const Index dim : {3, 32, 53}) {
    for_sources(2, dim, [&](const Source& rows) { check_conversions(dim, rows); });
  }
}

TEST(Codec, OneValueAnywhereTakesARowOutOfItsLimit) {
  constexpr Index dim = 149;
  constexpr float infinity = std::numeric_limits<float>::infinity();
  for_sources(1, dim + 1, [](Source source) {
    store(source.type, source.cell(0, dim), infinity);  // past the end
    for (Index d = 0; d < dim; ++d) {
      for (const float x : {8.5F, -8.5F, infinity, -infinity, std::nanf(""), 8.0F, -8.0F}) {
        store(source.type, source.cell(0, d), x);
        ASSERT_EQ(detail::kernels().is_within(source.row(0), dim, 8), std::abs(x) <= 8)
            << x << " at " << d;
      }
    }
  });
}

}  // namespace
}  // namespace kvattn::tests::codecs
