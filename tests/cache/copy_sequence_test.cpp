#include "support/subjects.hpp"

namespace kvattn::tests {
namespace {

TEST(CopySequence, KeepsEveryBitBetweenAnyTwoLayouts) {
  for (const Index group : {6, 16}) {
    const Shape shape{2, 2 * group, group};
    const Tokens tokens = Random(7).tokens(37, shape);
    for (const StoreChoice& from : stores(typical_layouts, group)) {
      AnyDenseCache source = make_cache(from, from, shape, {2, 40});
      append(source, 1, tokens);
      for (const Layout& layout : all_layouts()) {
        const StoreChoice to{from.format, layout};
        SCOPED_TRACE(from.name() + " to " + to.name());
        AnyPagedCache paged = paged_maker(to, to, 16)(shape, 1, 37);
        copy_sequence(source, 1, paged, 0);
        expect_same_bits(stored(paged.view(), 0, {0, 37}), stored(source.view(), 1, {0, 37}));
        AnyDenseCache back = make_cache(from, from, shape, {1, 37});
        copy_sequence(paged, 0, back, 0);
        expect_same_bits(stored(back.view(), 0, {0, 37}), stored(source.view(), 1, {0, 37}));
      }
    }
  }
}

TEST(CopySequence, StoresAnewWhatChangesFormat) {
  const Shape shape{2, 32};
  AnyDenseCache source = make_cache({U8<32>::format}, {F16::format}, shape, {1, 50});
  append(source, 0, Random(8).tokens(50, shape));
  AnyDenseCache target = make_cache({U8<32>::format}, {S4<16>::format}, shape, {2, 50});
  copy_sequence(source, 0, target, 0);
  const Tokens held = stored(source.view(), 0, {0, 50});
  append(target, 1, held);
  expect_same_bits(stored(target.view(), 0, {0, 50}),
                   {held.keys, stored(target.view(), 1, {0, 50}).values});
}

TEST(CopySequence, CarriesAWindowsGapAndAWindowTakesOnlyWhatItNeeds) {
  const Shape shape{1, 8};
  const Tokens tokens = Random(9).tokens(200, shape);
  const CacheConfig config{.kv_cache_precision = Precision::f32};
  AnyDenseCache dense = make_dense_cache(config, shape, {2, 200});
  append(dense, 0, tokens);
  const auto windowed = [&](Index window) {
    return detail::with_sequences(make_paged_cache(config, shape, {4, 16, window, 2}), 1);
  };
  AnyPagedCache narrow = windowed(30);
  copy_sequence(dense, 0, narrow, 0);
  EXPECT_EQ(narrow.length(0), 200);
  copy_sequence(narrow, 0, dense, 1);
  expect_same_bits(stored(dense.view(), 1, {160, 200}), tokens.slice(160, 40));
  expect_same_bits(stored(dense.view(), 1, {0, 16}), tokens.slice(0, 16));
  Tensor output(1, 1, 8);
  expect_refused("freed 16 to 159", [&] { attend(dense, 1, Tensor(1, 1, 8), output); });
  expect_refused("freed 16 to 159", [&] { dense.truncate(1, 100); });
  AnyPagedCache wide = windowed(41);
  expect_refused("needs the last 41", [&] { copy_sequence(narrow, 0, wide, 0); });
}

TEST(CopySequence, AFailureChangesNothing) {
  AnyDenseCache source = make_cache({F32::format}, {F32::format}, {1, 32}, {2, 40});
  append(source, 0, {filled({1, 1}), filled({1, 70000})});
  append(source, 1, {Tensor(17, 1, 32), Tensor(17, 1, 32)});
  AnyPagedCache target = paged_maker({F16::format}, {F16::format}, 16)({1, 32}, 1, 16);
  append(target, 0, {filled({3}), filled({4})});
  expect_refused("values of token 1, head 0", [&] { copy_sequence(source, 0, target, 0); });
  EXPECT_FALSE(can_copy_sequence(source, 1, target, 0));
  expect_refused<CapacityError>("need 2 pages", [&] { copy_sequence(source, 1, target, 0); });
  expect_refused("not live", [&] { copy_sequence(source, 0, target, 1); });
  expect_refused("const", [&] { copy_sequence(source, 0, std::as_const(target), 0); });
  const AnyDenseCache other = make_dense_cache({}, {2, 32}, {1, 1});
  expect_refused("shapes must agree", [&] { copy_sequence(other, 0, target, 0); });
  Half spoiled[32] = {Half(detail::infinity)};
  const auto store = detail::view_external(F16::format, target.view().keys.kernels,
                                           Order<0, 1, 2, 3>{}, spoiled, {1, 1, 1, 32}, {}, {});
  expect_refused("keys of token 0", [&] { copy_sequence(CacheView{store, store}, 0, target, 0); });
  copy_sequence(target, 0, target, 0);
  expect_same_bits(stored(target.view(), 0, {0, target.length(0)}), {filled({3}), filled({4})});
}

}  // namespace
}  // namespace kvattn::tests
