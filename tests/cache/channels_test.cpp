// By-channel keys: their tail through every operation, their accuracy and their limits.
#include <map>
#include <numeric>

#include "support/files.hpp"
#include "support/subjects.hpp"

namespace kvattn::tests {
namespace {

constexpr StoreChoice channel_keys{U4<ByChannel>::format};
constexpr StoreChoice exact_values{F32::format};

float as_half(float x) { return static_cast<float>(Half(x)); }

/// Keys of one head as the manual says that they are kept.
class ChannelModel {
 public:
  static constexpr Shape shape{1, 2};

  Index length() const { return kept_.tokens; }

  void append(Tensor keys) {
    detail::change_each(keys, [](float& x, Index) { x = as_half(x); });
    kept_.extend(keys);
    while (coded_.tokens + 64 <= length()) {
      const Tensor tile = kept_.slice(coded_.tokens, 64);
      AnyDenseCache alone = make_cache(channel_keys, exact_values, shape, {1, 64, false});
      alone.append(0, tile, tile);
      coded_.extend(stored(alone.view(), 0, {0, 64}).keys);
    }
  }

  /// Only the last finished tile, and what follows it, is still there in f16.
  void truncate(Index to) {
    for (Index i = 0; i < 2 * (coded_.tokens - 64); ++i) {
      kept_.data[to_size(i)] = as_half(coded_.data[to_size(i)]);
    }
    kept_ = kept_.slice(0, to);
    coded_ = coded_.slice(0, to / 64 * 64);
  }

  Tensor keys() const {
    Tensor all = coded_;
    all.extend(kept_.slice(coded_.tokens, length() - coded_.tokens));
    return all;
  }

 private:
  Tensor kept_{0, 1, 2};
  Tensor coded_{0, 1, 2};
};

class ChannelSimulation {
 public:
  ChannelSimulation(const PagedSize& size, const Layout& layout)
      : cache_(make_paged_cache(to_config({channel_keys.format, layout}, exact_values),
                                ChannelModel::shape, size)) {
    for (Index id = 0; id < 4; ++id) cache_.create(id);
  }

  void step() {
    const Index id = random_.between(0, 3);
    const Index other = (id + random_.between(1, 3)) % 4;
    const Index kind = random_.between(0, 19);
    if (kind < 10) {
      append(id, other);
    } else if (kind < 15) {
      const Index most = std::min(models_[id].length(), kind == 10 ? 300 : Index{20});
      truncate(id, models_[id].length() - random_.between(0, most));
    } else if (kind < 16) {
      cache_.trim(id);
    } else {
      duplicate(id, other, kind - 16);
    }
    for (const auto& [sequence, model] : models_) {
      for (const detail::Range held :
           detail::find_sequence(cache_.view(), sequence).extent.held()) {
        expect_same_bits(stored(cache_.view(), sequence, held).keys,
                         model.keys().slice(held.first, held.size()));
      }
    }
  }

 private:
  void append(Index id, Index other) {
    const Request batch[] = {{id, random_.between(0, 150)}, {other, random_.between(0, 3)}};
    if (!cache_.can_append(batch)) return truncate(id, 0);
    const Tensor keys = random_.tensor(batch[0].queries + batch[1].queries, 1, 2);
    cache_.append(batch, keys, keys);
    models_[id].append(keys.slice(0, batch[0].queries));
    models_[other].append(keys.slice(batch[0].queries, batch[1].queries));
  }

  void truncate(Index id, Index length) {
    if (!cache_.can_truncate(id, length)) return;
    cache_.truncate(id, length);
    models_[id].truncate(length);
  }

  void duplicate(Index from, Index to, Index way) {
    if (way == 0) {
      cache_.reorder({from, to}, {to, from});
      return std::swap(models_[from], models_[to]);
    }
    if (way == 1) {
      cache_.release(to);
      cache_.fork(from, to);
    } else if (!can_copy_sequence(cache_, from, cache_, to)) {
      return;
    } else if (way == 2 || random_.between(0, 3) > 0) {
      copy_sequence(cache_, from, cache_, to);
    } else {
      save_prompt(folder_ / "a", {cache_}, from);
      load_prompt(folder_ / "a", {cache_}, to);
    }
    models_[to] = models_[from];
  }

  AnyPagedCache cache_;
  Random random_{5};
  std::map<Index, ChannelModel> models_;
  Folder folder_;
};

TEST(ByChannel, KeepsItsTailThroughRandomOperations) {
  const std::pair<PagedSize, Layout> setups[] = {
      {{.pages = 24, .page_size = 64}, Tiled{}},
      {{.pages = 12, .page_size = 128}, Order<1, 2, 0, 3>{}},
      {{.pages = 16, .page_size = 64, .window = 9}, Order<0, 2, 3, 1>{}},
      {{.pages = 24, .page_size = 64, .window = 70, .keep_first = 3, .slack = 30}, Tiled{}}};
  for (const auto& [size, layout] : setups) {
    ChannelSimulation simulation(size, layout);
    for (int i = 0; i < 2000; ++i) {
      simulation.step();
      ASSERT_FALSE(HasFailure()) << "in operation " << i << ", with window " << size.window;
    }
  }
}

TEST(ByChannel, ARollbackOfUpTo64TokensLosesNothing) {
  const Shape shape{2, 32};
  const Tokens tokens = Random(1).tokens(320, shape);
  const Tokens draft = Random(2).tokens(64, shape);
  AnyDenseCache cache = make_cache(channel_keys, exact_values, shape, {2, 384, false});
  append(cache, 0, tokens);
  for (Index t = 0; t < 320; ++t) {
    append(cache, 1, draft.slice(0, t % 2 == 0 ? 64 : t % 7));
    cache.truncate(1, t);
    append(cache, 1, tokens.slice(t, 1));
  }
  expect_same_bits(stored(cache.view(), 1, {0, 320}), stored(cache.view(), 0, {0, 320}));
}

TEST(ByChannel, ADeepTruncationKeepsTheLargestHalfFinite) {
  Tensor keys(192, 1, 2, 65504);
  for (Index t = 0; t < 192; t += 2) keys.at(t, 0, 0) = -65504;
  AnyDenseCache cache = make_cache(channel_keys, exact_values, {1, 2}, {1, 192, false});
  cache.append(0, keys, keys);
  cache.truncate(0, 2);
  EXPECT_EQ(stored(cache.view(), 0, {0, 2}).keys.data, keys.slice(0, 2).data);
}

/// Attention's whole error with 4-bit keys, when some channels have this bias.
double error_with_key_bias(Format keys, float bias, bool in_all_channels) {
  Subject subject = make_subject({keys}, exact_values, {{2, 128}, 8});
  Tokens tokens = subject.new_tokens(1000);
  detail::change_each(tokens.keys, [&](float& x, Index d) {
    if (in_all_channels || detail::is_outlier_channel(d)) x += d % 2 == 0 ? bias : -bias;
  });
  subject.reset(1, 1000);
  subject.append(0, tokens);
  detail::Accuracy accuracy;
  subject.measure(accuracy, 0, subject.new_queries(16));
  return accuracy.total.value();
}

TEST(ByChannel, AKeyBiasOf60TimesTheSpreadCostsLittle) {
  for (const bool in_all_channels : {false, true}) {
    const auto growth = [&](Format keys) {
      const double ratio = error_with_key_bias(keys, 60, in_all_channels) /
                           error_with_key_bias(keys, 0, in_all_channels);
      RecordProperty(detail::to_text(keys).substr(3) + (in_all_channels ? "_all" : "_few"),
                     std::to_string(ratio));
      return ratio;
    };
    EXPECT_LE(growth(U4<ByChannel>::format), 1.5);
    EXPECT_GT(growth(U4<32>::format), 5);
  }
}

TEST(ByChannel, TheSizeQueriesCountEachSequencesTail) {
  const CacheConfig config = to_config(channel_keys, exact_values);
  constexpr Index tail = Index{128} * 3 * 128 * 2;
  // For a token of a head: its codes, its share of a tile's scales and offsets, and its values.
  constexpr Index tokens = Index{1024} * 3 * (64 + 8 + 512);
  const auto expect_near = [](Index bytes, Index expected) {
    EXPECT_GE(bytes, expected);
    EXPECT_LT(bytes, expected + 4096);
  };
  expect_near(dense_cache_bytes(config, {3, 128}, {2, 512}), tokens + 2 * tail);
  const PagedSize size{.pages = 16, .sequences = 5};
  expect_near(paged_cache_bytes(config, {3, 128}, size), tokens + 5 * tail);
  AnyPagedCache cache = make_paged_cache(config, {3, 128}, size);
  EXPECT_EQ(cache.bytes(), paged_cache_bytes(config, {3, 128}, size));
  for (Index id = 0; id < 7; ++id) cache.create(id);
  expect_near(cache.bytes(), tokens + 7 * tail);
}

TEST(ByChannel, CopiesToAndFromOtherFormats) {
  const Shape shape{2, 80};
  const Tokens tokens = Random(3).tokens(150, shape);
  AnyDenseCache exact = make_cache(exact_values, exact_values, shape, {2, 150, false});
  AnyDenseCache coded = make_cache(channel_keys, exact_values, shape, {2, 150, false});
  append(exact, 0, tokens);
  append(coded, 0, tokens);
  copy_sequence(exact, 0, coded, 1);
  copy_sequence(coded, 1, exact, 1);
  expect_same_bits(stored(exact.view(), 1, {0, 150}), stored(coded.view(), 0, {0, 150}));
}

TEST(ByChannel, MatchStopsWhereTheKeysCanGoOnWithoutLoss) {
  const Folder folder;
  const Shape shape{2, 80};
  const Tokens tokens = Random(4).tokens(280, shape);
  std::vector<std::int32_t> ids(280);
  std::iota(ids.begin(), ids.end(), 0);
  AnyDenseCache saved = make_cache(channel_keys, exact_values, shape, {1, 280, false});
  append(saved, 0, tokens);
  save_prompt(folder / "a", {saved}, 0, {.tokens = ids});
  for (const Layout& layout : typical_layouts) {
    for (const auto& [shared, loaded] :
         {std::pair{280, 280}, {257, 257}, {193, 193}, {191, 128}, {64, 64}, {63, 0}}) {
      AnyPagedCache cache =
          paged_maker({channel_keys.format, layout}, exact_values, 64)(shape, 1, 280);
      const LoadOptions options{.match = std::span(ids).first(to_size(shared))};
      ASSERT_EQ(load_prompt(folder / "a", {cache}, 0, options).length, loaded);
      append(cache, 0, tokens.slice(loaded, 280 - loaded));
      expect_same_bits(stored(cache.view(), 0, {0, 280}), stored(saved.view(), 0, {0, 280}));
    }
  }
  AnyDenseCache other = make_cache({U4<WholeHead>::format}, exact_values, shape, {1, 280, false});
  expect_refused<FileError>("u4:channel", [&] { load_prompt(folder / "a", {other}, 0); });
}

TEST(ByChannel, IsAGroupSizeOfTheConfiguration) {
  const Shape shape{1, 64};
  const CacheConfig config =
      CacheConfig::parse("kv_cache_precision=u8,key_cache_group_size=Channel");
  EXPECT_EQ(config.resolve(shape).key_cache_group_size, ByChannel);
  EXPECT_EQ(config.resolve(shape).value_cache_group_size, 32);
  EXPECT_EQ(CacheConfig::parse(config.to_string()), config);
  // A model's setting gives way to a user's format that cannot have it.
  const CacheConfig user{.kv_cache_precision = Precision::s8};
  EXPECT_EQ(user.resolve(config, shape).key_cache_group_size, 32);

  const Tokens tokens = Random(6).tokens(100, shape);
  AnyDenseCache configured = make_dense_cache(config, shape, {1, 100, false});
  DenseCache<Store<U8<ByChannel>>, Store<U8<32>>> typed(shape, {1, 100, false});
  append(configured, 0, tokens);
  append(typed, 0, tokens);
  expect_same_bits(stored(typed.view(), 0, {0, 100}), stored(configured.view(), 0, {0, 100}));
}

TEST(ByChannel, IsRefusedWhereItCannotWork) {
  const Shape shape{1, 64};
  const auto resolve = [&](const char* text) { CacheConfig::parse(text).resolve(shape); };
  expect_refused("values cannot be by channel",
                 [&] { resolve("kv_cache_precision=u8; value_cache_group_size=channel"); });
  expect_refused("only u8 and u4",
                 [&] { resolve("kv_cache_precision=s4; key_cache_group_size=channel"); });
  expect_refused("values cannot be by channel", [&] {
    resolve("kv_cache_precision=u8; key_cache_group_size=channel; values_shared_with_keys=true");
  });
  const CacheConfig config = to_config(channel_keys, exact_values);
  expect_refused("pages of 64", [&] { make_paged_cache(config, shape, {4, 32}); });
  expect_refused("the caller's pages", [&] { page_bytes(config, shape, 64); });

  AnyDenseCache cache = make_dense_cache(config, shape, {1, 256, false});
  append(cache, 0, Random(7).tokens(100, shape));
  CacheView shorter = cache.view();
  const Index lengths[] = {10};
  shorter.lengths = lengths;
  expect_refused("end_key", [&] { stored(shorter, 0, {0, 10}); });

  AnyPagedCache windowed = make_paged_cache({}, shape, {.pages = 16, .page_size = 16, .window = 9});
  windowed.create(0);
  append(windowed, 0, Random(7).tokens(100, shape));
  windowed.trim(0);
  expect_refused("whole tiles", [&] { copy_sequence(windowed, 0, cache, 0); });
  EXPECT_EQ(cache.length(0), 100);
}

}  // namespace
}  // namespace kvattn::tests
