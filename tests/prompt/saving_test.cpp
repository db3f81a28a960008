// Saving replaces a file whole, or not at all.
#include <sys/resource.h>
#include <sys/wait.h>

#include <csignal>
#include <thread>
#include <vector>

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

  /// Starts a process that stops in the middle of a save, and returns its id once it has.
  pid_t stop_while_saving(const std::string& path) {
    const pid_t child = fork();
    if (child == 0) {
      limit_files(20000);
      std::signal(SIGXFSZ, [](int) { std::raise(SIGSTOP); });
      save(path);
      _exit(0);
    }
    int status = 0;
    EXPECT_TRUE(waitpid(child, &status, WUNTRACED) == child && WIFSTOPPED(status));
    return child;
  }

  static void kill_and_wait(pid_t child) {
    kill(child, SIGKILL);
    waitpid(child, nullptr, 0);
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

TEST_F(Saving, AKillLeavesTheOldFileAndTheNextSaveRemovesTheRest) {
  fs::permissions(path_, fs::perms::owner_read);
  const pid_t children[] = {stop_while_saving(path_), stop_while_saving(folder_ / "new.kv")};
  for (const pid_t child : children) kill_and_wait(child);
  EXPECT_EQ(read_file(path_), "old");
  EXPECT_EQ(folder_.files(), 3);
  save(folder_ / "b.kv");
  EXPECT_EQ(folder_.files(), 2);
  EXPECT_TRUE(can_load_prompt(folder_ / "b.kv", {cache_}, 0));
}

TEST_F(Saving, SparesTheDraftOfALivingProcess) {
  const pid_t child = stop_while_saving(path_);
  save(path_);
  EXPECT_EQ(folder_.files(), 2);
  kill_and_wait(child);
  save(path_);
  EXPECT_EQ(folder_.files(), 1);
}

TEST_F(Saving, SparesTheUsersFiles) {
  const std::string name = detail::os::draft_name(12, 3);
  const std::string others[] = {".kvattn-12-3.tmp", ".kvattn-12-3-456789.tmp", ".kvattn-notes.tmp",
                                name + ".bak", name.substr(1)};
  for (const std::string& other : others) write_file(folder_ / other, "mine");
  fs::create_symlink(others[0], folder_ / name);
  fs::create_directory(folder_ / detail::os::draft_name(12, 4));
  save(path_);
  EXPECT_EQ(folder_.files(), 3 + std::ssize(others));
  EXPECT_EQ(read_file(folder_ / name), "mine");
}

TEST_F(Saving, ManyThreadsSaveToOneFolder) {
  std::vector<std::thread> threads;
  for (const char* name : {"a.kv", "a.kv", "b.kv", "c.kv"}) {
    threads.emplace_back([this, name] {
      for (int i = 0; i < 25; ++i) EXPECT_NO_THROW(save(folder_ / name));
    });
  }
  for (std::thread& thread : threads) thread.join();
  EXPECT_EQ(folder_.files(), 3);
  EXPECT_EQ(read_file(path_), read_file(folder_ / "c.kv"));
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
