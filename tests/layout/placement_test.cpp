#include <set>

#include "support/subjects.hpp"

namespace kvattn::tests {
namespace {

TEST(Layout, ThereAreTwentyFive) {
  std::set<std::string> names;
  for (const Layout& layout : all_layouts()) names.insert(detail::to_text(layout));
  EXPECT_EQ(names.size(), 25);
  EXPECT_TRUE(names.contains("tiled") && names.contains("0,2,3,1"));
}

/// Marks the bytes of one head of one token, and says whether all were in range and unmarked.
bool claim_token(const detail::StoreView& store, const detail::Planes& token,
                 std::vector<std::byte>& memory) {
  bool ok = true;
  const auto claim = [&](const std::byte* first, Index bytes) {
    for (Index at = first - memory.data(); bytes-- > 0; ++at) {
      ok = ok && at >= 0 && at < std::ssize(memory) &&
           std::exchange(memory[to_size(at)], std::byte{1}) == std::byte{0};
    }
  };
  const detail::Geometry& geometry = store.geometry();
  const detail::StatedFormat format = detail::stated(store.info->precision);
  for (Index group = 0; group < geometry.groups; ++group) {
    for (Index column = 0; column < geometry.columns; ++column) {
      claim(token.codes + detail::column_offset(geometry, group, column), (format.bits + 7) / 8);
    }
    if (format.scaled()) claim(token.scales + group * geometry.scale_group_stride, 2);
    if (format.offset) claim(token.offsets + group * geometry.scale_group_stride, 2);
  }
  return ok;
}

TEST(Layout, EveryCellAndScaleHasAPlaceOfItsOwn) {
  constexpr Index slots = 2;
  constexpr Index tokens = 19;
  constexpr Index heads = 3;
  for (const Index group : {6, 16}) {
    for (const StoreChoice& store : stores(all_layouts(), group)) {
      for (const detail::Side side : {detail::Side::keys, detail::Side::values}) {
        const detail::PlacedStore placed(store.spec(), side, slots, tokens, heads, 3 * group);
        std::vector<std::byte> memory(to_size(placed.bytes()));
        const detail::StoreView view = placed.view_at(memory.data());
        for (Index i = 0; i < slots * tokens * heads; ++i) {
          const auto token = token_at(view, i / heads / tokens, i / heads % tokens, i % heads);
          ASSERT_TRUE(claim_token(view, token, memory)) << store.name();
        }
      }
    }
  }
}

TEST(Layout, AnOrderListsTheAxesOutermostFirst) {
  for (const Layout& layout : all_layouts()) {
    if (layout.tiled) continue;
    const Axes lengths = {2, 16, 3, 6};  // a slot is then a whole number of cache lines
    const detail::Addressing at =
        detail::place(detail::head_geometry(detail::format_info({Precision::f16}).packing, 6, 6),
                      layout, detail::Side::keys, {2, 16, 3})
            .addressing;
    const Axes strides = {at.codes.slot, at.geometry.token_stride, at.codes.head,
                          at.geometry.column_stride};
    Index packed = 2;
    for (std::size_t i = 4; i-- > 0; packed *= lengths[layout.order[i]]) {
      EXPECT_EQ(strides[layout.order[i]], packed) << detail::to_text(layout);
    }
  }
}

TEST(Layout, PaddingCostsLittle) {
  for (const StoreChoice& store : stores(all_layouts())) {
    const detail::StatedFormat format = detail::stated(store.format.precision);
    const Index group_bytes = 4 * format.bits + (format.scaled() ? 2 : 0) + (format.offset ? 2 : 0);
    const Index least = Index{2} * 4 * 4096 * 8 * (128 / 32) * group_bytes;
    const Index bytes = dense_cache_bytes(to_config(store, store), {8, 128}, {4, 4096});
    EXPECT_GE(bytes, least) << store.name();
    EXPECT_LE(bytes, least + least / 25) << store.name();
  }
}

}  // namespace
}  // namespace kvattn::tests
