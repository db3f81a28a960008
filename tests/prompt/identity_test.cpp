// A file gives only the tokens that its ids stand for, and only to the model that made it.
#include <numeric>

#include "support/files.hpp"
#include "support/subjects.hpp"

namespace kvattn::tests {
namespace {

class Identity : public ::testing::Test {
 protected:
  Identity() {
    std::iota(ids_.begin(), ids_.end(), 0);
    cache_.create(0);
    grow(300);
  }

  void grow(Index count) { append(cache_, 0, Random(1).tokens(count, {1, 4})); }

  /// How many tokens match after saving with so many ids, through a fork and a copy.
  Index matched(Index ids) {
    const auto some = std::span(ids_).first(to_size(ids));
    cache_.fork(0, 1);
    copy_sequence(cache_, 1, other_, 0);
    cache_.release(1);
    save_prompt(folder_ / "a", {other_}, 0, {.tokens = some});
    const PromptInfo info = load_prompt(folder_ / "a", {other_}, 0, {.match = some});
    EXPECT_EQ(std::ssize(info.tokens), ids);
    return info.length;
  }

  Folder folder_;
  std::vector<std::int32_t> ids_ = std::vector<std::int32_t>(500);
  AnyPagedCache cache_ = make_paged_cache({}, {1, 4}, {.pages = 10});
  AnyDenseCache other_ = make_dense_cache({}, {1, 4}, {1, 500});
};

TEST_F(Identity, IdsFromBeforeAnEditMatchOnlyUpToIt) {
  cache_.erase(0, 64, 128);
  EXPECT_EQ(matched(300), 64);
  EXPECT_EQ(matched(236), 236) << "these are the ids of the tokens that are left";
  grow(100);
  EXPECT_EQ(matched(300), 64);
  EXPECT_EQ(matched(400), 64);
  cache_.keep(0, 10, {10, 12});
  EXPECT_EQ(matched(13), 11);
  cache_.truncate(0, 11);
  grow(100);
  EXPECT_EQ(matched(112), 111) << "the edited tokens are gone";
}

TEST_F(Identity, IdsFromBeforeACutMatchOnlyUpToIt) {
  cache_.truncate(0, 200);
  EXPECT_EQ(matched(300), 200);
  grow(50);
  EXPECT_EQ(matched(300), 200);
  EXPECT_EQ(matched(251), 250) << "the last token was sampled, and has not run";
  EXPECT_EQ(matched(220), 200);
  cache_.erase(0, 230, 250);
  grow(19);
  EXPECT_EQ(matched(250), 230);
  cache_.truncate(0, 0);
  grow(50);
  EXPECT_EQ(matched(300), 50);
}

TEST_F(Identity, AFileOfOtherWeightsIsRefused) {
  save_prompt(folder_ / "a", {cache_}, 0, {.fingerprint = UINT64_MAX});
  expect_refused<FileError>("fingerprint",
                            [&] { load_prompt(folder_ / "a", {other_}, 0, {.fingerprint = 5}); });
  EXPECT_EQ(other_.length(0), 0);
  EXPECT_TRUE(can_load_prompt(folder_ / "a", {other_}, 0, {.fingerprint = UINT64_MAX}));
  EXPECT_EQ(load_prompt(folder_ / "a", {other_}, 0).fingerprint, UINT64_MAX);
  save_prompt(folder_ / "a", {cache_}, 0);
  EXPECT_EQ(load_prompt(folder_ / "a", {other_}, 0, {.fingerprint = 5}).fingerprint, 0U);
}

}  // namespace
}  // namespace kvattn::tests
