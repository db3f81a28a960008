// Files on Linux, macOS and other POSIX systems. system.hpp describes the names.
#pragma once

#include <kvattn/core/system/common.hpp>
#include <kvattn/core/system/posix_access.hpp>

#include <dirent.h>
#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <sys/uio.h>
#include <unistd.h>
#ifdef __linux__
#include <sys/xattr.h>
#endif

#include <cerrno>
#include <climits>
#include <cstdio>
#include <cstring>
#include <ctime>
#include <span>
#include <string>
#include <utility>

// In a 32-bit program, glibc's plain calls stop at 2 GiB unless the program's own flags lift that
// limit. These names take 64-bit sizes and offsets under any flags.
#ifdef __GLIBC__
#define KVATTN_LARGE_FILE(name) ::name##64
#else
#define KVATTN_LARGE_FILE(name) ::name
#endif

namespace kvattn::detail::inline KVATTN_ABI::os {

using Stat = struct KVATTN_LARGE_FILE(stat);
using Target = iovec;

inline Cause last_error() {
  Cause cause;
  std::snprintf(cause.text, sizeof cause.text, "%s", std::strerror(errno));
  return cause;
}

inline bool fail_with(int error) {
  errno = error;
  return false;
}

inline bool read_stat(const std::string& path, Stat& to) {
  return KVATTN_LARGE_FILE(stat)(path.c_str(), &to) == 0;
}
inline bool read_stat(int file, Stat& to) { return KVATTN_LARGE_FILE(fstat)(file, &to) == 0; }

template <class PathOrNumber>
bool read_status(const PathOrNumber& file, FileStatus& to) {
  Stat all = {};
  if (!read_stat(file, all)) return false;
#ifdef __APPLE__
  const timespec modified = all.st_mtimespec;
#else
  const timespec modified = all.st_mtim;
#endif
  to = {all.st_size, {modified.tv_sec, modified.tv_nsec}, S_ISREG(all.st_mode)};
  return true;
}

// Access control lists (ACLs), in the form that `Access` takes. Only Linux's are supported.
// `read_acl` returns the list's size in bytes, 0 for none, or -1 with the cause in errno.
#ifdef __linux__
inline constexpr char acl_attribute[] = "system.posix_acl_access";

inline Index acl_size(ssize_t result) {
  return result < 0 && (errno == ENODATA || errno == ENOTSUP) ? 0 : result;
}
inline Index read_acl(const std::string& path, std::span<std::byte> to) {
  return acl_size(getxattr(path.c_str(), acl_attribute, to.data(), to.size()));
}
inline bool may_have_acl(int file) {
  return acl_size(fgetxattr(file, acl_attribute, nullptr, 0)) != 0;
}
inline bool write_acl(int file, std::span<const std::byte> acl) {
  return fsetxattr(file, acl_attribute, acl.data(), acl.size(), 0) == 0;
}
#else
inline Index read_acl(const std::string&, std::span<std::byte>) { return 0; }
inline bool may_have_acl(int) { return false; }
inline bool write_acl(int, std::span<const std::byte>) { return fail_with(ENOTSUP); }
#endif

class File {
 public:
  File() = default;
  File(const File&) = delete;
  File& operator=(const File&) = delete;
  ~File() { close(); }

  /// By default to read, and without blocking, as the path may name a pipe.
  bool open(const std::string& path, int flags = O_RDONLY | O_NONBLOCK, mode_t mode = 0) {
    number_ = KVATTN_LARGE_FILE(open)(path.c_str(), flags | O_CLOEXEC, mode);
    return number_ >= 0;
  }
  bool close() { return number_ < 0 || ::close(std::exchange(number_, -1)) == 0; }

  /// Opens the same file as the `other`, and shares its lock.
  bool duplicate(const File& other) {
    number_ = fcntl(other.number_, F_DUPFD_CLOEXEC, 0);
    return number_ >= 0;
  }

  /// Fails with EWOULDBLOCK if another File has the lock, in any process. The system frees it when
  /// the file is closed, however the process ends.
  bool try_lock() const { return flock(number_, LOCK_EX | LOCK_NB) == 0; }

  int number() const { return number_; }
  bool read_status(FileStatus& to) const { return os::read_status(number_, to); }

  Index read(Index offset, std::span<std::byte> to) const {
    return uninterrupted([&] {
      return KVATTN_LARGE_FILE(pread)(number_, to.data(), to.size(), static_cast<Offset>(offset));
    });
  }
  Index scatter(Index offset, std::span<const Target> targets) const {
    return KVATTN_LARGE_FILE(preadv)(number_, targets.data(), static_cast<int>(targets.size()),
                                     static_cast<Offset>(offset));
  }
  Index write(std::span<const std::byte> bytes) const {
    return uninterrupted([&] { return ::write(number_, bytes.data(), bytes.size()); });
  }

  bool flush() const {
#ifdef __APPLE__
    // There fsync leaves the bytes in the drive's own cache. Not every file system can do more.
    if (fcntl(number_, F_FULLFSYNC) == 0) return true;
    if (errno == EIO || errno == ENOSPC) return false;
#endif
    return fsync(number_) == 0;
  }

 private:
  using Offset = decltype(Stat::st_size);

  template <class Call>
  static Index uninterrupted(Call call) {
    while (true) {
      if (const Index count = call(); count >= 0 || errno != EINTR) return count;
    }
  }

  int number_ = -1;
};

/// Its file is locked for as long as it has a draft's name.
class Draft {
 public:
  /// `scratch` must hold the longest ACL, which has 64 KiB.
  bool create(const std::string& path, std::span<std::byte> scratch) {
    target_ = path;
    if (!follow_links()) return false;
    folder_ = beside_target(".");
    remove_abandoned_drafts();
    Stat old = {};
    if (read_stat(target_, old)) return create_like(old, scratch);
    return errno == ENOENT && create_temporary(0666);
  }

  Index write(std::span<const std::byte> bytes) const { return file_.write(bytes); }

  bool publish() {
    if (!file_.flush() || !file_.close()) return false;
    if (std::rename(temporary_.c_str(), target_.c_str()) != 0) return false;
    exists_ = false;
    lock_.close();
    // Flushing the folder makes the rename survive a power cut. If it fails, a power cut may bring
    // back the old file, which is still whole.
    File folder;
    if (folder.open(folder_)) folder.flush();
    return true;
  }

  void discard() {
    if (std::exchange(exists_, false)) unlink(temporary_.c_str());
    file_.close();
    lock_.close();
  }

 private:
  std::string beside_target(const std::string& name) const {
    return target_.substr(0, target_.rfind('/') + 1) + name;
  }

  /// Renaming onto a symbolic link would replace the link, and not the file that it names.
  bool follow_links() {
    for (int links = 0; links < 40; ++links) {
      char next[PATH_MAX] = {};
      if (readlink(target_.c_str(), next, sizeof next - 1) <= 0) return true;
      target_ = next[0] == '/' ? std::string(next) : beside_target(next);
    }
    return fail_with(ELOOP);
  }

  /// Those that cannot be removed stay, and are no reason for a save to fail.
  void remove_abandoned_drafts() const {
    struct Listing {
      DIR* folder;
      ~Listing() {
        if (folder != nullptr) closedir(folder);
      }
    } const listing{opendir(folder_.c_str())};
    if (listing.folder == nullptr) return;
    while (const auto* const entry = KVATTN_LARGE_FILE(readdir)(listing.folder)) {
      if (is_draft_name(entry->d_name)) remove_unless_locked(beside_target(entry->d_name));
    }
  }

  static void remove_unless_locked(const std::string& path) {
    // NFS locks only a file that is open for writing, but the draft of a read-only one is
    // read-only.
    constexpr int flags = O_NOFOLLOW | O_NONBLOCK;
    File draft;
    FileStatus status;
    if (!draft.open(path, O_WRONLY | flags) && !draft.open(path, O_RDONLY | flags)) return;
    if (draft.read_status(status) && status.is_regular && draft.try_lock()) unlink(path.c_str());
  }

  bool create_temporary(mode_t mode) {
    // Processes in different containers may have the same id, so the time is part of the name.
    timespec now = {};
    clock_gettime(CLOCK_REALTIME, &now);
    const Index writer = Index{getpid()} % 1'000'000 * 1'000'000'000 + now.tv_nsec;
    while (true) {
      temporary_ = beside_target(new_draft_name(writer));
      exists_ = file_.open(temporary_, O_WRONLY | O_CREAT | O_EXCL, mode);
      if (!exists_ && errno != EEXIST) return false;
      if (exists_ && claim()) return lock_.duplicate(file_);
      discard();
    }
  }

  /// Locks the new file. It fails if another save took it for abandoned first. Where the file
  /// system has no locks, no save does that.
  bool claim() const {
    Stat now = {};
    if (!file_.try_lock()) return errno != EWOULDBLOCK;
    return read_stat(temporary_, now) || errno != ENOENT;
  }

  /// The new file starts with an owner-only mode, which also masks any entries that it inherits
  /// from the folder's default ACL.
  bool create_like(const Stat& old, std::span<std::byte> scratch) {
    const Index acl_bytes = read_acl(target_, scratch);
    if (acl_bytes < 0) return false;
    access_ = Access({old.st_uid, old.st_gid}, old.st_mode, scratch.first(to_size(acl_bytes)));
    Stat now = {};
    if (!create_temporary(old.st_mode & S_IRWXU) || !read_stat(file_.number(), now)) return false;
    if (now.st_gid != old.st_gid && !change_ownership(static_cast<uid_t>(-1), old.st_gid)) {
      return false;
    }
    // Set permissions before changing the owner too, as the saver may have no right to afterwards.
    if (!permit()) return false;
    return now.st_uid == old.st_uid ||
           (change_ownership(old.st_uid, static_cast<gid_t>(-1)) && permit());
  }

  bool change_ownership(uid_t user, gid_t group) const {
    return is_tolerable(fchown(file_.number(), user, group) == 0);
  }

  /// Gives the file as much of the old access as is safe with the owner and the group that it has.
  bool permit() {
    Stat now = {};
    if (!read_stat(file_.number(), now)) return false;
    const Permissions permissions = access_.permissions_for({now.st_uid, now.st_gid});
    // A mode would unmask an inherited ACL. A list replaces it, and sets the mode in the same step.
    return is_tolerable(permissions.needs_acl || may_have_acl(file_.number())
                            ? write_acl(file_.number(), permissions.acl)
                            : fchmod(file_.number(), static_cast<mode_t>(permissions.mode)) == 0);
  }

  /// A change of ownership or permissions may fail if the saver lacks the right, the file system
  /// lacks support, or a container does not map the id; the file then keeps its stricter
  /// permissions. Other failures, such as a full disk, end the save.
  static bool is_tolerable(bool succeeded) {
    return succeeded || errno == EPERM || errno == EACCES || errno == ENOTSUP || errno == ENOSYS ||
           errno == EINVAL;
  }

  std::string target_;
  std::string folder_;
  std::string temporary_;
  bool exists_ = false;  // the temporary file
  Access access_;
  File file_;
  File lock_;  // the same file, which stays open while `file_` is closed and renamed
};

}  // namespace kvattn::detail::inline KVATTN_ABI::os

#undef KVATTN_LARGE_FILE
