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
  EXPECT_EQ(stores_for("kv_cache_precision=u8"), "u8:32 tiled / u8:32 tiled");
  EXPECT_EQ(stores_for("kv_cache_precision=u4"), "u8:32 tiled / u4:32 tiled");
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
            "u8:16 tiled / u8:32 0,1,2,3");
  EXPECT_EQ(stores_for("kv_cache_precision=u4", model), "u8:32 0,1,2,3 / u4:32 0,1,2,3");
  EXPECT_EQ(stores_for("value_cache_precision=f32", "kv_cache_precision=u4"),
            "u8:32 tiled / f32 tiled");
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
  EXPECT_EQ(stores_for("kv_cache_precision=u8", "key_cache_group_size=64", {1, 96}),
            "u8:32 tiled / u8:32 tiled");
  EXPECT_EQ(stores_for("kv_cache_precision=u4", "", {1, 80, 6}), "u8:16 tiled / u4:6 tiled");
  expect_refused("must be even", [] { stores_for("kv_cache_precision=u4", "", {1, 8, 7}); });
}

TEST(CacheConfig, ReadsTextAsPeopleWriteIt) {
  const CacheConfig expected{.key_cache_precision = Precision::f16,
                             .value_cache_precision = Precision::s8,
                             .value_cache_layout = Order<0, 2, 3, 1>{}};
  for (const char* text :
       {"key_cache_precision=f16,value_cache_precision=s8,value_cache_layout=0,2,3,1",
        " KEY_CACHE_PRECISION = FP16 ;value_cache_layout = 0, 2, 3, 1, Value_Cache_Precision=Int8;",
        "\xef\xbb\xbf# a, b=c\r\nkey_cache_precision=\"float16\"\r\n\r\nvalue_cache_precision=i8 # "
        "d"
        "\rvalue_cache_layout=\tOrder<0, 2, 3, 1>\nkey_cache_precision=half\n"}) {
    EXPECT_EQ(CacheConfig::parse(text), expected) << text;
  }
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
      {"u8", "'u8' is not name=value"},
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
