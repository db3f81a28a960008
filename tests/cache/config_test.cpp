#include <cmath>
#include <sstream>

#include "support/subjects.hpp"

namespace kvattn::tests {
namespace {

/// The stores of a cache made from some settings over the model's.
std::string stores_for(const char* settings, const char* model = "", const Shape& shape = {1, 64}) {
  const CacheConfig config = CacheConfig::parse(settings).resolve(CacheConfig::parse(model), shape);
  EXPECT_EQ(CacheConfig::parse(config.to_string()), config);
  EXPECT_EQ(config.resolve(shape), config);
  const AnyDenseCache cache = make_dense_cache(config, shape, {.capacity = 1});
  const CacheView view = cache.view();
  return detail::join(
      {detail::to_text(view.keys.format()), " ", detail::to_text(*config.key_cache_layout), " / ",
       detail::to_text(view.values.format()), " ", detail::to_text(*config.value_cache_layout)});
}

TEST(CacheConfig, SpecificSettingsOverrideHints) {
  EXPECT_EQ(stores_for(""), "f16 tiled / f16 tiled");
  EXPECT_EQ(stores_for("u8; key_cache_precision=u8"), "u8:32 tiled / u8:32 tiled");
  EXPECT_EQ(stores_for("u8; key_cache_group_size=16"), "u8:16 tiled / u8:32 tiled");
  EXPECT_EQ(stores_for("s8; key_cache_group_size=head"), "s8:64 tiled / s8:32 tiled");
  EXPECT_EQ(stores_for("s8; key_cache_group_size=channel"), "u8:channel tiled / s8:32 tiled");
  EXPECT_EQ(stores_for("s4; key_cache_group_size=32"), "u8:32 tiled / s4:32 tiled");
  EXPECT_EQ(stores_for("key_cache_precision=u4,kv_cache_precision=u4,value_cache_group_size=head"),
            "u4:32 tiled / u4:64 tiled");
  EXPECT_EQ(stores_for("kv_cache_layout=0,2,1,3,value_cache_layout=0231,value_cache_precision=s8"),
            "f16 0,2,1,3 / s8:32 0,2,3,1");
}

TEST(CacheConfig, TheCallersSettingsOverrideTheModels) {
  const char* const model = "key_cache_precision=s8; key_cache_group_size=16; kv_cache_layout=0123";
  EXPECT_EQ(stores_for("", model), "s8:16 0,1,2,3 / f16 0,1,2,3");
  EXPECT_EQ(stores_for("kv_cache_precision=bf16", model), "bf16 0,1,2,3 / bf16 0,1,2,3");
  EXPECT_EQ(stores_for("kv_cache_precision=u8; key_cache_layout=tiled", model),
            "u8:channel tiled / u8:32 0,1,2,3");
  EXPECT_EQ(stores_for("kv_cache_precision=u4", model), "u8:channel 0,1,2,3 / u4:32 0,1,2,3");
  EXPECT_EQ(stores_for("value_cache_precision=f32", "kv_cache_precision=u4"),
            "u8:channel tiled / f32 tiled");
  EXPECT_EQ(stores_for("key_cache_group_size=16", "u8"), "u8:16 tiled / u8:32 tiled");
  EXPECT_EQ(stores_for("", "u8; key_cache_group_size=16"), "u8:16 tiled / u8:32 tiled");
}

TEST(CacheConfig, IntegerHintsGiveKeysByChannel) {
  for (const auto& [hint, values] : {std::pair{"u8", "u8"},
                                     {"uint8", "u8"},
                                     {"s8", "s8"},
                                     {"int8", "s8"},
                                     {"q8_0", "s8"},
                                     {"u4", "u4"},
                                     {"q4_1", "u4"},
                                     {"s4", "s4"},
                                     {"int4", "s4"},
                                     {"Q4_0", "s4"}}) {
    const std::string expected = detail::join({"u8:channel tiled / ", values, ":32 tiled"});
    EXPECT_EQ(stores_for(hint), expected);
    EXPECT_EQ(stores_for("", hint), expected);
  }
}

TEST(CacheConfig, AHintsKeysAreF16WhereTheyCannotBeByChannel) {
  using Keys = Store<F16>;
  using Values = Store<U8<32>>;
  const Shape shape{2, 64};
  const CacheConfig hint = CacheConfig::parse("u8");
  for (const CacheConfig& config : {hint, hint.resolve(shape), CacheConfig{}.resolve(hint, shape),
                                    CacheConfig::parse(hint.resolve(shape).to_string())}) {
    SCOPED_TRACE(config.to_string());
    const PageBytes page = page_bytes(config, shape, 64);
    EXPECT_EQ(page.keys, (page_bytes<Keys, Values>(shape, 64).keys));
    EXPECT_EQ(page.values, (page_bytes<Keys, Values>(shape, 64).values));
    const detail::Memory memory(page.keys + page.values, detail::Paging::small);
    const PagePool pool{
        {memory.data(), to_size(page.keys)}, {memory.data() + page.keys, to_size(page.values)}, 1};
    EXPECT_EQ(paged_view(config, shape, pool).keys.format().precision, Precision::f16);
    for (const Index page_size : {16, 32, 64, 128}) {
      const PagedSize size{4, page_size};
      const AnyPagedCache cache = make_paged_cache(config, shape, size);
      EXPECT_EQ(detail::to_text(cache.view().keys.format()), page_size < 64 ? "f16" : "u8:channel");
      EXPECT_EQ(cache.bytes(), paged_cache_bytes(config, shape, size));
      EXPECT_EQ(paged_cache_config(config, shape, size).key_cache_precision,
                cache.view().keys.format().precision);
    }
  }
  const auto latent_keys = [](const char* text) {
    return CacheConfig::parse(text).resolve({1, 576, 512}).key_cache_precision;
  };
  EXPECT_EQ(latent_keys("u8; values_shared_with_keys=true"), Precision::u8);
  EXPECT_EQ(latent_keys("int4; values_shared_with_keys=true"), Precision::u8);
  CacheConfig resolved = CacheConfig::parse("u8").resolve({1, 576, 512});
  resolved.value_cache_precision.reset();
  resolved.value_cache_group_size.reset();
  resolved.value_cache_layout.reset();
  resolved.key_cache_layout.reset();
  resolved.values_shared_with_keys = true;
  EXPECT_EQ(resolved.resolve({1, 576, 512}).key_cache_group_size, 32);
  EXPECT_EQ(latent_keys("key_cache_precision=u8; values_shared_with_keys=true"), Precision::u8);
  expect_refused("pages of 64", [&] {
    make_paged_cache(CacheConfig::parse("u8; key_cache_group_size=channel"), shape, {4, 16});
  });
}

/// Attention's whole error when five of the slowest rotary dims of the keys have a bias of 400.
double error_on_biased_keys(const char* settings, Index page_size) {
  const CacheConfig config = CacheConfig::parse(settings);
  const auto make = [&](const Shape& shape, Index sequences, Index capacity) {
    const PagedSize size = detail::pages_for(sequences, capacity, page_size);
    return detail::with_sequences(make_paged_cache(config, shape, size), sequences);
  };
  Subject subject(detail::erase_maker(make), {{2, 128}, 8}, {});
  Tokens tokens = subject.new_tokens(1000);
  for (Index t = 0; t < 1000; ++t) {
    for (const Index pair : {59, 60, 61, 62, 63}) {
      const double angle = static_cast<double>(t) * std::pow(1e6, static_cast<double>(pair) / -64);
      for (const Index head : {0, 1}) {
        tokens.keys.at(t, head, pair) += static_cast<float>(400 * std::cos(angle));
        tokens.keys.at(t, head, pair + 64) += static_cast<float>(400 * std::sin(angle));
      }
    }
  }
  subject.reset(1, 1000);
  subject.append(0, tokens);
  detail::Accuracy accuracy;
  subject.measure(accuracy, 0, subject.new_queries(16));
  return accuracy.total.value();
}

TEST(KnownFaults, AHintHoldsOnBiasedKeys) {
  for (const Index page_size : {16, 64}) {
    for (const char* hint :
         {"u8", "int8", "u4; value_cache_precision=u8", "int4; value_cache_precision=u8"}) {
      const double error = error_on_biased_keys(hint, page_size);
      RecordProperty(detail::join({std::string(hint, 2), "_", page_size}), std::to_string(error));
      EXPECT_LT(error, 0.05) << hint << " in pages of " << page_size;
    }
  }
  const double by_token = error_on_biased_keys("u8; key_cache_group_size=32", 64);
  RecordProperty("by_token", std::to_string(by_token));
  EXPECT_GT(by_token, 0.2);
}

TEST(CacheConfig, AGroupSizeNeedsAFormatWithGroups) {
  expect_refused(
      "key_cache_group_size is channel, but the keys are f16, which has no groups; set "
      "key_cache_precision",
      [] { stores_for("key_cache_group_size=channel"); });
  expect_refused("but the keys are bf16", [] { stores_for("bf16; key_cache_group_size=channel"); });
  expect_refused("is 32, but the keys are f32",
                 [] { stores_for("key_cache_group_size=32", "f32"); });
  expect_refused("is head, but the values are f16",
                 [] { stores_for("value_cache_group_size=head"); });
  EXPECT_EQ(stores_for("f16; key_cache_group_size=32"), "f16 tiled / f16 tiled");
}

TEST(KnownFaults, GroupDoesNotDivideHead) {
  expect_refused("key_cache_group_size is 64; it must divide the head size, 96", [] {
    stores_for("kv_cache_precision=u8, key_cache_group_size=64", "", {1, 96});
  });
  expect_refused("value_cache_group_size is 3; it must be even and divide", [] {
    stores_for("kv_cache_precision=u4, value_cache_group_size=3", "", {1, 96});
  });
  expect_refused("key_cache_group_size is 0", [] {
    make_dense_cache({.key_cache_group_size = 0}, {1, 96}, {1, 1});
  });
  EXPECT_EQ(stores_for("kv_cache_precision=u8", "value_cache_group_size=64", {1, 96}),
            "u8:channel tiled / u8:32 tiled");
  EXPECT_EQ(stores_for("kv_cache_precision=u4", "", {1, 80, 6}), "u8:channel tiled / u4:6 tiled");
  expect_refused("must be even", [] { stores_for("kv_cache_precision=u4", "", {1, 8, 7}); });
}

TEST(CacheConfig, ReadsTextAsPeopleWriteIt) {
  const CacheConfig expected{.key_cache_precision = Precision::f16,
                             .value_cache_precision = Precision::s8,
                             .value_cache_layout = Order<0, 2, 3, 1>{}};
  for (
      const char* text :
      {"key_cache_precision=f16,value_cache_precision=s8,value_cache_layout=0,2,3,1",
       " KEY_CACHE_PRECISION = FP16 ;value_cache_layout = 0, 2, 3, 1, Value_Cache_Precision=Int8;",
       "\xef\xbb\xbf# a, b=c\r\nkey_cache_precision=\"float16\"\r\n\r\nvalue_cache_precision=i8 # "
       "d"
       "\rvalue_cache_layout=\tOrder<0, 2, 3, 1>\nkey_cache_precision=half\n",
       "---\nkey_cache_precision: f16\nvalue_cache_precision: q8_0\nvalue_cache_layout: [0, 2, 3, "
       "1]\n",
       R"({"key_cache_precision": "torch.float16", "value_cache_layout": [0,2,3,1], "value_cache_precision": "s8"})",
       "--key-cache-precision f16 --value-cache-layout 0 2 3 1  --value-cache-precision=s8",
       "key_cache_precision=f16 value_cache_precision=s8\tvalue_cache_layout=0,2,3,1",
       "- key_cache_precision:\u00a0\u201cf16\u201d\n- value_cache_precision: s8\n- "
       "value_cache_layout: 0231"}) {
    EXPECT_EQ(CacheConfig::parse(text), expected) << text;
  }
}

TEST(CacheConfig, APrecisionAloneIsTheHint) {
  for (const char* text : {"u8", " 'UINT8'\r\n", "u8 # half the memory", "u8,"}) {
    EXPECT_EQ(CacheConfig::parse(text), CacheConfig{Precision::u8}) << text;
  }
  EXPECT_EQ(CacheConfig::parse("u8, kv_cache_layout=tiled"),
            CacheConfig::parse("kv_cache_layout=tiled; u8"));
}

TEST(CacheConfig, PrintsAsResolved) {
  std::ostringstream printed;
  printed << CacheConfig::parse("kv_cache_precision=u4, key_cache_precision=f16").resolve({1, 80});
  EXPECT_EQ(printed.str(),
            "key_cache_precision=f16; value_cache_precision=u4; value_cache_group_size=16; "
            "key_cache_layout=tiled; value_cache_layout=tiled");
}

TEST(CacheConfig, NamesEachMistake) {
  const std::pair<std::string, const char*> mistakes[] = {
      {"kv_precision=u8", "no setting 'kv_precision'; the settings are kv_cache_precision, key_"},
      {"kv_cache_precision=fp8", "'fp8'; the precisions are f32, f16, bf16, u8, s8, u4, s4"},
      {"kv_cache_precision=", "no precision ''"},
      {"q5_0", "no precision 'q5_0'"},
      {"kv_cache_precision", "'kv_cache_precision' is not name=value"},
      {"key_cache_precision=u8,u4", "'u4' is not name=value"},
      {"key_cache_precision=u8 u4", "no precision 'u8 u4'"},
      {"key_cache_group_size=-32", "'-32' must be a positive number"},
      {"key_cache_group_size=3 2", "'3 2' must be a positive number"},
      {"key_cache_group_size=32,64", "'32,64' must be a positive number"},
      {"key_cache_group_size=99999999999999999999", "must be a positive number"},
      {"kv_cache_layout=0,1,2,2", "no layout '0,1,2,2'"},
      {"kv_cache_precision=u8;kv_cache_precision=u4", "is set to u8 and to u4"},
      {std::string("k\0v\0", 4), "UTF-16"}};
  for (const auto& mistake : mistakes) {
    expect_refused(mistake.second, [&] { CacheConfig::parse(mistake.first); });
  }
}

}  // namespace
}  // namespace kvattn::tests
