// No damaged, forged or foreign file loads, or changes a cache.
#include <sys/stat.h>

#include "support/files.hpp"
#include "support/forgery.hpp"
#include "support/subjects.hpp"

namespace kvattn::tests {
namespace {

class Damage : public ::testing::Test {
 protected:
  Damage() {
    const Tokens tokens = Random(14).tokens(3, {1, 2});
    append(dense_, 0, tokens);
    append(paged_, 0, tokens);
    save_prompt(path_, {dense_, paged_}, 0, {"m", std::array{1, 2, 3}});
    good_ = read_file(path_);
    dense_.truncate(0, 0);
    paged_.truncate(0, 0);
    for (const float value : {1.0F, 3.0F}) {
      append(dense_, 0, {Tensor(1, 1, 2), Tensor(1, 1, 2, value)});
      append(paged_, 0, {Tensor(1, 1, 2), Tensor(1, 1, 2, value)});
    }
  }

  /// This is also the known fault of a failed load that leaves bad data.
  void expect_unloadable(const char* words) {
    expect_refused<FileError>(words, [&] { load_prompt(path_, {dense_, paged_}, 0); });
    for (const CacheRef layer : {CacheRef(dense_), CacheRef(paged_)}) {
      Tensor output(1, 1, 2);
      attend(layer, 0, Tensor(1, 1, 2), output);
      EXPECT_EQ(output.data[0], 2);
    }
  }
  void expect_unloadable(const char* words, const std::string& file) {
    write_file(path_, file);
    expect_unloadable(words);
  }

  std::string forged(std::size_t at, Index number) const {
    std::string file = good_;
    set_number(file, at, number);
    return with_checksums(file);
  }

  Folder folder_;
  std::string path_ = folder_ / "a.kv";
  std::string good_;
  AnyDenseCache dense_ = make_dense_cache({}, {1, 2}, {1, 16});
  AnyPagedCache paged_ = paged_maker({U8<2>::format}, {U4<2>::format}, 16)({1, 2}, 1, 16);
};

TEST_F(Damage, EveryCutIsRefused) {
  for (std::size_t size = 0; size < good_.size(); ++size) {
    expect_unloadable(size == 0 ? "empty" : "cut short", good_.substr(0, size));
  }
  expect_unloadable("calls for", good_ + '\0');
}

TEST_F(Damage, EveryChangeOfOneByteIsRefused) {
  const int file = open(path_.c_str(), O_WRONLY | O_CLOEXEC);
  for (std::size_t at = 0; at < good_.size() && !HasFailure(); ++at) {
    for (int change = 256; change-- > 0;) {  // the last one puts the byte back
      const auto byte = static_cast<char>(good_[at] ^ change);
      ASSERT_EQ(pwrite(file, &byte, 1, static_cast<off_t>(at)), 1);
      ASSERT_EQ(can_load_prompt(path_, {dense_, paged_}, 0), change == 0) << at << " " << change;
      if (change == 1) expect_unloadable(at < 8 ? "not a kvattn prompt file" : "damaged");
    }
  }
  close(file);
}

TEST_F(Damage, ForgedSizesAreRefusedBeforeAnyAllocation) {
  expect_unloadable("format version 5, and this release reads only 1 to 4", forged(8, 5));
  expect_unloadable("format version 0, and", forged(8, 0));
  expect_unloadable("damaged", forged(8, 2));
  // Each number of the preamble, and of the second layer's record.
  for (const std::size_t at :
       {16U, 24U, 32U, 136U, 144U, 152U, 160U, 168U, 176U, 184U, 192U, 200U, 208U}) {
    for (const Index number : {Index{-1}, Index{17}, Index{1} << 40, INT64_MAX, INT64_MIN}) {
      SCOPED_TRACE(::testing::Message() << number << " at " << at);
      expect_unloadable("", forged(at, number));
    }
  }
  // The window, and each number of the first layer's history.
  for (std::size_t at = 216; at < 224 + 104; at += 8) {
    expect_unloadable("impossible sizes", forged(at, INT64_MIN));
    if (at >= 240) expect_unloadable("impossible sizes", forged(at, 17));
  }
}

TEST_F(Damage, NumbersThatNoCacheHoldsAreRefused) {
  constexpr std::size_t body = 48 + 2 * (88 + 104) + 8 + 12 + 1 + 8;
  constexpr std::size_t key_scales = body + 128 + 64;
  for (const auto& [at, half] : {std::pair{body, 0x7e00},
                                 {key_scales, 0x7c00},
                                 {key_scales, 0xbc00},
                                 {key_scales + 32, 0xfc00}}) {
    expect_unloadable("numbers that no cache can", forged(at, half));
  }
}

TEST_F(Damage, WhatIsNoPromptFileIsNamed) {
  expect_unloadable("not a kvattn prompt file", "GGUF");
  expect_unloadable("not a kvattn prompt file", std::string(1000, 'x'));
  std::filesystem::remove(path_);
  expect_unloadable("a.kv': No such file");
  ASSERT_EQ(mkfifo(path_.c_str(), 0600), 0);
  expect_unloadable("not a regular file");
  path_ = folder_ / "";
  expect_unloadable("not a regular file");
}

}  // namespace
}  // namespace kvattn::tests
