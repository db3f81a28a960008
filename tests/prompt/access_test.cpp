// A save keeps who may use a file where the system allows, and never lets anyone else in.
#ifdef __linux__

#include <grp.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <sys/xattr.h>

#include <csignal>

#include "support/files.hpp"
#include "support/subjects.hpp"

namespace kvattn::tests {
namespace {

enum AclTag : std::uint16_t {
  acl_owner = 1,
  acl_named_user = 2,
  acl_group = 4,
  acl_named_group = 8,
  acl_mask = 16,
  acl_others = 32,
};

/// An entry of an access control list, as Linux stores it.
struct AclEntry {
  AclTag tag;
  std::uint16_t rights;
  std::uint32_t id = ~0U;
};
using Acl = std::vector<AclEntry>;

constexpr const char* access_acl = "system.posix_acl_access";
constexpr const char* default_acl = "system.posix_acl_default";

bool set_acl(const std::string& path, const char* which, const Acl& acl) {
  std::string bytes("\2\0\0\0", 4);
  bytes.append(reinterpret_cast<const char*>(acl.data()), acl.size() * sizeof(AclEntry));
  return setxattr(path.c_str(), which, bytes.data(), bytes.size(), 0) == 0;
}

/// Empty for none.
std::string acl_of(const std::string& path) {
  std::string bytes(1024, '\0');
  const ssize_t size = getxattr(path.c_str(), access_acl, bytes.data(), bytes.size());
  return bytes.substr(0, size < 0 ? 0 : to_size(size));
}

struct stat status_of(const std::string& path) {
  struct stat status = {};
  EXPECT_EQ(stat(path.c_str(), &status), 0) << path;
  return status;
}

mode_t mode_of(const std::string& path) { return status_of(path).st_mode & 07777; }

class FileAccess : public ::testing::Test {
 protected:
  FileAccess() {
    append(cache, 0, Random(16).tokens(16, cache.shape()));
    write_file(path, "old");
  }
  void save() { save_prompt(path, {cache}, 0); }

  /// Every new file in the folder is then open to `user`.
  bool open_folder_to(uid_t user) {
    return set_acl(folder / "", default_acl,
                   {{acl_owner, 7},
                    {acl_named_user, 7, user},
                    {acl_group, 7},
                    {acl_mask, 7},
                    {acl_others, 7}});
  }

  /// One that keeps the group out, though the mode shows the mask in the group's place.
  bool share_file_with(uid_t user) {
    return set_acl(path, access_acl,
                   {{acl_owner, 6},
                    {acl_named_user, 4, user},
                    {acl_group, 0},
                    {acl_mask, 4},
                    {acl_others, 0}});
  }

  Folder folder;
  std::string path = folder / "a.kv";
  AnyDenseCache cache = make_dense_cache({}, {1, 32}, {1, 16});
};

TEST_F(FileAccess, TheUmaskAppliesOnlyToANewFile) {
  const mode_t usual = umask(027);
  for (const mode_t mode : {0666U, 0604U, 0440U, 0060U, 0000U}) {
    EXPECT_EQ(chmod(path.c_str(), mode), 0);
    save();
    EXPECT_EQ(mode_of(path), mode);
  }
  std::filesystem::remove(path);
  save();
  write_file(folder / "plain", "");
  EXPECT_EQ(mode_of(path), mode_of(folder / "plain"));
  umask(usual);
}

TEST_F(FileAccess, AnAclIsKept) {
  if (!share_file_with(5001) || !open_folder_to(5002)) GTEST_SKIP() << "skipped: no ACLs here";
  const std::string before = acl_of(path);
  save();
  EXPECT_EQ(acl_of(path), before);
  EXPECT_EQ(mode_of(path), 0640);
}

TEST_F(FileAccess, TheFoldersDefaultAclAppliesOnlyToANewFile) {
  if (!open_folder_to(5002)) GTEST_SKIP() << "skipped: no ACLs here";
  ASSERT_EQ(chmod(path.c_str(), 0640), 0);
  save();
  EXPECT_EQ(acl_of(path), "");
  EXPECT_EQ(mode_of(path), 0640);
  std::filesystem::remove(path);
  save();
  EXPECT_NE(acl_of(path), "");
}

/// These act as made-up users, in child processes, and let the kernel say what each may do.
class FileAccessAsRoot : public FileAccess {
 protected:
  struct User {
    uid_t id;
    std::vector<gid_t> groups;  // the first is that of the user's new files
  };

  static constexpr uid_t old_owner = 5001;
  static constexpr uid_t named_user = 5002;
  static constexpr uid_t saver = 5003;
  static constexpr uid_t stranger = 5004;
  static constexpr gid_t old_group = 6001;
  static constexpr gid_t named_group = 6002;
  static constexpr gid_t savers_group = 6003;
  static constexpr gid_t other_group = 6004;

  void SetUp() override {
    ASSERT_EQ(chmod((folder / "").c_str(), 0777), 0);
    const auto look_into_folder = [&] { return access((folder / "").c_str(), W_OK | X_OK); };
    if (geteuid() != 0 || chown(path.c_str(), old_owner, old_group) != 0 ||
        chmod(path.c_str(), 0600) != 0 || run_as({saver, {savers_group}}, look_into_folder) != 0) {
      GTEST_SKIP() << "skipped: this needs root, and a temporary folder that other users can reach";
    }
  }

  /// Returns what `call` does, or 255 for any failure.
  template <class Call>
  static int run_as(const User& user, Call call) {
    const pid_t child = fork();
    if (child == 0) {
      if (setgroups(user.groups.size(), user.groups.data()) != 0 || setgid(user.groups[0]) != 0 ||
          setuid(user.id) != 0) {
        _exit(255);
      }
      try {
        _exit(call());
      } catch (const std::exception&) {
        _exit(255);
      }
    }
    int status = 0;
    return waitpid(child, &status, 0) == child && WIFEXITED(status) ? WEXITSTATUS(status) : 255;
  }

  void save_as(const User& user) {
    const auto call = [&] {
      save();
      return 0;
    };
    EXPECT_EQ(run_as(user, call), 0);
  }

  /// Returns the temporary file of a save that ends at its first write.
  std::string crash_as(const User& user) {
    const auto call = [&] {
      std::signal(SIGXFSZ, [](int) { _exit(9); });
      const rlimit no_bytes = {};
      setrlimit(RLIMIT_FSIZE, &no_bytes);
      save();
      return 0;
    };
    EXPECT_EQ(run_as(user, call), 9);
    for (const auto& entry : std::filesystem::directory_iterator(folder / "")) {
      if (entry.path().extension() == ".tmp") return entry.path();
    }
    return "";
  }

  /// What the users but the saver may do with a file, in each mix of groups: read 2, write 1.
  static std::vector<int> rights_to(const std::string& file) {
    const auto ask = [&] {
      return (access(file.c_str(), R_OK) == 0 ? 2 : 0) | (access(file.c_str(), W_OK) == 0 ? 1 : 0);
    };
    std::vector<int> rights;
    for (const uid_t id : {old_owner, named_user, stranger}) {
      for (int mix = 0; mix < 8; ++mix) {
        User user{id, {other_group}};
        if ((mix & 1) != 0) user.groups.push_back(old_group);
        if ((mix & 2) != 0) user.groups.push_back(named_group);
        if ((mix & 4) != 0) user.groups.push_back(savers_group);
        rights.push_back(run_as(user, ask));
      }
    }
    return rights;
  }

  /// For the old file as it is now, with the temporary file and then with the new one.
  void expect_nobody_gains(const User& user) {
    const std::vector<int> before = rights_to(path);
    const std::string temporary = crash_as(user);
    ASSERT_NE(temporary, "");
    for (const std::string& file : {temporary, path}) {
      if (file == path) save_as(user);  // which may remove the temporary file
      const std::vector<int> after = rights_to(file);
      for (std::size_t i = 0; i < after.size(); ++i) {
        EXPECT_EQ(after[i] & ~before[i], 0) << file << ", user " << i / 8 << ", groups " << i % 8;
      }
    }
    std::filesystem::remove(temporary);
  }

  /// Root, the owner outside the group, a member of the group, and an outsider.
  std::vector<User> savers = {{0, {savers_group}},
                              {old_owner, {savers_group}},
                              {saver, {savers_group, old_group}},
                              {saver, {savers_group}}};
};

TEST_F(FileAccessAsRoot, EachSaverKeepsWhatItCan) {
  struct Case {
    std::size_t saver;
    mode_t before;
    uid_t owner;
    gid_t group;
    mode_t after;
  };
  const Case cases[] = {
      {0, 0640, old_owner, old_group, 0640},    {0, 0466, old_owner, old_group, 0466},
      {1, 0640, old_owner, savers_group, 0600}, {1, 0604, old_owner, savers_group, 0600},
      {2, 0660, saver, old_group, 0660},        {2, 0466, saver, old_group, 0444},
      {3, 0664, saver, savers_group, 0644},     {3, 0666, saver, savers_group, 0666}};
  for (const Case& one : cases) {
    SCOPED_TRACE(::testing::Message() << "saver " << one.saver << ", " << std::oct << one.before);
    ASSERT_EQ(chown(path.c_str(), old_owner, old_group), 0);
    ASSERT_EQ(chmod(path.c_str(), one.before), 0);
    expect_nobody_gains(savers[one.saver]);
    EXPECT_EQ(status_of(path).st_uid, one.owner);
    EXPECT_EQ(status_of(path).st_gid, one.group);
    EXPECT_EQ(mode_of(path), one.after);
  }
}

TEST_F(FileAccessAsRoot, EverySaverKeepsTheUsersThatAnAclNames) {
  if (!share_file_with(named_user)) GTEST_SKIP() << "skipped: no ACLs here";
  const std::string before = acl_of(path);
  for (const User& user : savers) {
    ASSERT_EQ(chown(path.c_str(), old_owner, old_group), 0);
    save_as(user);
    EXPECT_EQ(acl_of(path), before);
  }
}

TEST_F(FileAccessAsRoot, NobodyGainsUnderAnyAcl) {
  if (!open_folder_to(stranger)) GTEST_SKIP() << "skipped: no ACLs here";
  Random random(17);
  const auto rights = [&] {
    constexpr std::uint16_t choices[] = {0, 2, 4, 6, 6};
    return choices[random.between(0, 4)];
  };
  for (std::size_t round = 0; round < 32; ++round) {
    SCOPED_TRACE(round);
    const Acl plain = {{acl_owner, rights()}, {acl_group, rights()}, {acl_others, rights()}};
    const Acl named = {{acl_owner, rights()},
                       {acl_named_user, rights(), old_owner},
                       {acl_named_user, rights(), named_user},
                       {acl_group, rights()},
                       {acl_named_group, rights(), named_group},
                       {acl_mask, rights()},
                       {acl_others, rights()}};
    ASSERT_EQ(chown(path.c_str(), old_owner, old_group), 0);
    ASSERT_TRUE(set_acl(path, access_acl, round < 8 ? plain : named));
    expect_nobody_gains(savers[round % savers.size()]);
  }
}

}  // namespace
}  // namespace kvattn::tests

#endif
