// When memory runs out, saving, loading and configuration text throw kvattn's own errors, and
// change nothing.
#include "support/allocations.hpp"
#include "support/files.hpp"
#include "support/subjects.hpp"

namespace kvattn::tests {
namespace {

template <class Kind>
bool is_a(const Error& error) {
  return dynamic_cast<const Kind*>(&error) != nullptr;
}

void expect_no_memory(const Error& error) {
  EXPECT_TRUE(is_a<CapacityError>(error)) << error.what();
  EXPECT_TRUE(std::string(error.what()).starts_with("kvattn: the system refused")) << error.what();
}

/// For a call that would have failed anyway: it gives its own error, whole, or one about memory.
template <class Kind, class Call>
void expect_own_error_or_no_memory(Shortage shortage, Call call) {
  std::string usual;
  try {
    call();
    FAIL() << "the call succeeded";
  } catch (const Kind& error) {
    usual = error.what();
  }
  fail_each_allocation(shortage, call, [&](const Error& error) {
    if (!is_a<Kind>(error) || error.what() != usual) expect_no_memory(error);
  });
}

/// A dense layer, and a paged one with by-channel keys and larger blocks.
class ShortOfMemory : public ::testing::TestWithParam<Shortage> {
 protected:
  static constexpr Shape shape{2, 64};
  static constexpr Index length = 150;

  ShortOfMemory() {
    paged.create(0);
    replace_tokens(length);
  }

  void replace_tokens(Index count) {
    const Tokens tokens = Random(static_cast<std::uint64_t>(count)).tokens(count, shape);
    dense.truncate(0, 0);
    paged.truncate(0, 0);
    append(dense, 0, tokens);
    append(paged, 0, tokens);
  }

  void save(const std::string& to) { save_prompt(to, layers, 0, {.model = model, .tokens = ids}); }

  /// All that the layers hold.
  std::string contents() {
    const Folder scratch;
    save(scratch / "contents");
    return read_file(scratch / "contents");
  }

  Folder folder;
  std::string path = folder / "a.kv";
  std::string model = "a name that is too long to lie within a string";
  std::vector<std::int32_t> ids = std::vector<std::int32_t>(length, 7);
  AnyDenseCache dense = make_dense_cache({}, shape, {1, length});
  AnyPagedCache paged = make_paged_cache({.key_cache_precision = Precision::u4,
                                          .value_cache_precision = Precision::f32,
                                          .key_cache_group_size = ByChannel},
                                         shape, {.pages = 4});
  std::vector<CacheRef> layers = {dense, paged};
};

TEST_P(ShortOfMemory, SavingLeavesNoFile) {
  const auto check = [&](const Error& error) {
    expect_no_memory(error);
    EXPECT_EQ(folder.files(), 0);
  };
  fail_each_allocation(
      GetParam(), [&] { save(path); }, check);
  EXPECT_TRUE(read_file(path) == contents());
}

TEST_P(ShortOfMemory, SavingLeavesTheOldFile) {
  write_file(path, "old");
  const std::string link = folder / "link";
  std::filesystem::create_symlink(path, link);
  const auto check = [&](const Error& error) {
    expect_no_memory(error);
    EXPECT_TRUE(read_file(path) == "old");
    EXPECT_EQ(folder.files(), 2);
  };
  fail_each_allocation(
      GetParam(), [&] { save(link); }, check);
  EXPECT_TRUE(read_file(path) == contents());
}

TEST_P(ShortOfMemory, LoadingChangesNoLayer) {
  save(path);
  replace_tokens(20);
  const std::string before = contents();
  const Index free_pages = paged.free_pages();
  const auto check = [&](const Error& error) {
    expect_no_memory(error);
    EXPECT_TRUE(contents() == before);
    EXPECT_EQ(paged.free_pages(), free_pages);
  };
  const auto ask = [&] { can_load_prompt(path, layers, 0); };
  const auto load = [&] { load_prompt(path, layers, 0, {.model = model, .match = ids}); };
  fail_each_allocation(GetParam(), ask, check);
  fail_each_allocation(GetParam(), load, check);
  EXPECT_TRUE(contents() == read_file(path));
}

TEST_P(ShortOfMemory, ARefusedFileIsStillAnError) {
  save(path);
  const std::string missing = folder / "none/a.kv";
  const Shortage shortage = GetParam();
  expect_own_error_or_no_memory<FileError>(shortage, [&] { save(missing); });
  expect_own_error_or_no_memory<FileError>(shortage, [&] { load_prompt(missing, layers, 0); });
  expect_own_error_or_no_memory<FileError>(shortage, [&] { load_prompt(path, {paged, dense}, 0); });
  expect_own_error_or_no_memory<FileError>(
      shortage, [&] { load_prompt(path, layers, 0, {.model = "some other model's name"}); });
  AnyDenseCache small = make_dense_cache({}, shape, {1, 16});
  expect_own_error_or_no_memory<CapacityError>(shortage, [&] {
    load_prompt(path, {small, paged}, 0);
  });
  EXPECT_EQ(folder.files(), 1);
}

TEST_P(ShortOfMemory, ConfigurationTextGivesErrors) {
  const char* const text = "kv_cache_precision=u8; key_cache_layout=0,2,3,1";
  CacheConfig config;
  std::string written;
  const auto parse = [&] { config = CacheConfig::parse(text); };
  const auto write = [&] { written = config.to_string(); };
  fail_each_allocation(GetParam(), parse, expect_no_memory);
  fail_each_allocation(GetParam(), write, expect_no_memory);
  EXPECT_EQ(written, text);
  for (const char* wrong :
       {"a setting without any value", "kv_cache_precision=sixteen bits or so",
        "kv_cache_layout=innermost first, please", "key_cache_group_size=as small as can be",
        "kv_cache_precision=u8; kv_cache_precision=s8", "the_precision_of_it_all=u8"}) {
    expect_own_error_or_no_memory<ArgumentError>(GetParam(), [&] { CacheConfig::parse(wrong); });
  }
}

TEST_P(ShortOfMemory, AnErrorKeepsItsKindAndItsMessage) {
  const auto refuse = [] { detail::fail<FileError>({"a text, ", -12, " and the number ", 0.5F}); };
  fail_each_allocation(GetParam(), refuse, [](const Error& error) {
    EXPECT_TRUE(is_a<FileError>(error));
    EXPECT_STREQ(error.what(), "kvattn: a text, -12 and the number 0.5");
  });
  const std::string text(5000, 'x');
  const auto refuse_at_length = [&] { detail::fail({text}); };
  fail_each_allocation(GetParam(), refuse_at_length, [&](const Error& error) {
    EXPECT_TRUE(is_a<ArgumentError>(error));
    EXPECT_EQ(error.what(), ("kvattn: " + text).substr(0, 511));
  });
  const auto join = [&] { detail::join({text, 1, text}); };
  fail_each_allocation(GetParam(), join, expect_no_memory);
}

INSTANTIATE_TEST_SUITE_P(Allocations, ShortOfMemory,
                         ::testing::Values(Shortage::once, Shortage::from_then_on),
                         [](const ::testing::TestParamInfo<Shortage>& run) {
                           return run.param == Shortage::once ? "FailOnce" : "FailFromThenOn";
                         });

}  // namespace
}  // namespace kvattn::tests
