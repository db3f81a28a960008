// Random combinations of all features, formats, layouts and containers, against the reference.
#include "support/subjects.hpp"

namespace kvattn::tests {
namespace {

/// Makes one side compact, or both.
void make_compact(Random& random, StoreChoice& keys, StoreChoice& values) {
  const Index sides = random.between(1, 3);
  if (sides != 1) keys = compact_stores[random.between(0, 1)];
  if (sides != 2 || values.shared) values = compact_stores[random.between(0, 1)];
}

TEST(Property, AnyFeaturesInAnyStoresAndContainer) {
  for (std::uint64_t seed = 0; seed < 480 && !HasFailure(); ++seed) {
    Random random(seed);
    constexpr Index dims[] = {6, 20, 32, 32, 48, 64, 64, 80};
    Shape shape{random.between(1, 2), dims[random.between(0, 7)], dims[random.between(0, 7)]};
    StoreChoice keys = random_store(random, shape.key_dim);
    StoreChoice values = random_store(random, shape.value_dim);
    if (random.between(0, 4) == 0) {
      while (!detail::is_dim_innermost(keys.layout)) keys = random_store(random, shape.key_dim);
      values = {keys.format, keys.layout, /*shared=*/true};
      shape.value_dim = random.between(shape.key_dim / 2, shape.key_dim);
    }
    Index page_size = random.between(0, 1) * (16 << random.between(0, 4));
    if (seed % 2 == 1 && detail::stated(keys.format.precision).offset && !values.shared) {
      keys.format.group = ByChannel;
      page_size = detail::round_up(page_size, 64);
    }
    const bool compact = seed >= 400;
    if (compact) {
      if (values.shared) shape.value_dim = shape.key_dim;
      make_compact(random, keys, values);
      page_size = detail::round_up(page_size, 64);
    }
    const Index group = random.between(0, 19) == 0 ? 50 : random.between(1, 7);
    SCOPED_TRACE(::testing::Message()
                 << "seed " << seed << ": " << keys.name() << " and " << values.name() << ", dims "
                 << shape.key_dim << " and " << shape.value_dim << ", pages of " << page_size);
    const Threads threads{static_cast<int>(random.between(1, 3))};
    Subject subject(any_maker(keys, values, page_size), {shape, shape.heads * group}, threads);
    subject.random = random;
    const Index lengths[] = {(compact ? 100 : 0) + random.between(1, seed % 8 == 0 ? 900 : 200),
                             random.between(0, 70)};
    subject.reset(2, std::max(lengths[0], lengths[1]));
    subject.append({{0, lengths[0]}, {1, lengths[1]}}, subject.new_tokens(lengths[0] + lengths[1]));
    detail::expect_features_work(subject, lengths);
  }
}

}  // namespace
}  // namespace kvattn::tests
