// Saving replaces a file whole, or not at all.
#include <sys/resource.h>

#include <csignal>

#include "support/files.hpp"
#include "support/subjects.hpp"

namespace kvattn::tests {
namespace {

namespace fs = std::filesystem;

class Saving : public ::testing::Test {
 protected:
  Saving() {
    append(cache_, 0, Random(15).tokens(100, cache_.shape()));
    write_file(path_, "old");
  }
  void save(const std::string& path) { save_prompt(path, {std::as_const(cache_)}, 0); }

  /// Past this size a write fails, as on a full disk, and raises SIGXFSZ. Returns the old limit.
  static rlim_t limit_files(rlim_t bytes) {
    rlimit limit{};
    getrlimit(RLIMIT_FSIZE, &limit);
    std::swap(limit.rlim_cur, bytes);
    setrlimit(RLIMIT_FSIZE, &limit);
    return bytes;
  }

  Folder folder_;
  std::string path_ = folder_ / "a.kv";
  AnyDenseCache cache_ = make_dense_cache({}, {2, 32}, {1, 100});
};

TEST_F(Saving, AFullDiskLeavesTheOldFileAndNoOther) {
  const auto handler = std::signal(SIGXFSZ, SIG_IGN);
  const rlim_t before = limit_files(20000);
  expect_refused<FileError>("a.kv': File too large", [&] { save(path_); });
  limit_files(before);
  std::signal(SIGXFSZ, handler);
  EXPECT_EQ(read_file(path_), "old");
  EXPECT_EQ(folder_.files(), 1);
}

using SavingDeathTest = Saving;

TEST_F(SavingDeathTest, ACrashLeavesTheOldFile) {
  const auto die_halfway = [&] {
    std::signal(SIGXFSZ, [](int) { _exit(9); });
    limit_files(20000);
    save(path_);
  };
  EXPECT_EXIT(die_halfway(), ::testing::ExitedWithCode(9), "");
  EXPECT_EQ(read_file(path_), "old");
  save(path_);
  EXPECT_TRUE(can_load_prompt(path_, {cache_}, 0));
}

TEST_F(Saving, KeepsPermissionsAndFollowsLinks) {
  fs::permissions(path_, fs::perms::owner_read | fs::perms::owner_write);
  fs::create_symlink("a.kv", folder_ / "link");
  save(folder_ / "link");
  EXPECT_TRUE(fs::is_symlink(folder_ / "link"));
  EXPECT_EQ(fs::status(path_).permissions(), fs::perms::owner_read | fs::perms::owner_write);
  EXPECT_TRUE(can_load_prompt(path_, {cache_}, 0));
  EXPECT_EQ(folder_.files(), 2);
}

TEST_F(Saving, NamesWhatIsWrongWithThePathOrTheArguments) {
  expect_refused<FileError>("No such file", [&] { save(folder_ / "none/a.kv"); });
  expect_refused<FileError>("not a regular file", [&] { save(folder_ / ""); });
  expect_refused<FileError>("not a file's name", [&] { save(""); });
  expect_refused("sequence is 1", [&] { save_prompt(path_, {cache_}, 1); });
  expect_refused("options.model is 5000",
                 [&] { save_prompt(path_, {cache_}, 0, {std::string(5000, 'm')}); });
  EXPECT_EQ(read_file(path_), "old");
  EXPECT_EQ(folder_.files(), 1);
}

TEST_F(Saving, LeavesOutWhatWasTruncated) {
  cache_.truncate(0, 37);
  save(path_);
  AnyDenseCache fresh = make_dense_cache({}, {2, 32}, {1, 37});
  append(fresh, 0, stored(cache_.view(), 0, {0, 37}));
  save_prompt(folder_ / "b.kv", {fresh}, 0);
  EXPECT_TRUE(read_file(path_) == read_file(folder_ / "b.kv"));
}

}  // namespace
}  // namespace kvattn::tests
