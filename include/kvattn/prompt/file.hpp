// Files on POSIX: one that is only read, and one that replaces another in a single step.
#pragma once

#include <kvattn/core/buffer.hpp>
#include <kvattn/prompt/access.hpp>
#include <kvattn/prompt/posix.hpp>

#include <atomic>
#include <cerrno>
#include <climits>
#include <cstring>
#include <span>
#include <string>
#include <utility>

namespace kvattn::detail::inline KVATTN_ABI {

/// A file to read. It is not mapped, because the process would be killed if another program
/// truncated a mapped file. Nothing here throws; a call that returns false has set `error()`.
class InputFile : private Descriptor {
 public:
  bool open(const std::string& path) {
    // Without blocking, as the path may name a pipe.
    if (!Descriptor::open(path, O_RDONLY | O_NONBLOCK) || !read_status(number(), status_)) {
      return refuse(std::strerror(errno));
    }
    return S_ISREG(status_.st_mode) || refuse("it is not a regular file");
  }

  Index size() const { return status_.st_size; }
  const char* error() const { return error_; }

  bool read(Index offset, std::span<std::byte> to) {
    while (!to.empty()) {
      const Index got = Descriptor::read(offset, to);
      if (got < 0 && errno == EINTR) continue;
      if (got <= 0) return refuse(got == 0 ? "it was cut short meanwhile" : std::strerror(errno));
      to = to.subspan(to_size(got));
      offset += got;
    }
    return true;
  }

  using Descriptor::scatter;

  /// Whether nobody has written to it since it was opened.
  bool is_unchanged() {
    FileStatus now = {};
    if (!read_status(number(), now)) return refuse(std::strerror(errno));
    const bool same = now.st_size == size() && modified(now).tv_sec == modified(status_).tv_sec &&
                      modified(now).tv_nsec == modified(status_).tv_nsec;
    return same || refuse("another program wrote to it meanwhile");
  }

 private:
  bool refuse(const char* error) {
    error_ = error;
    return false;
  }

  FileStatus status_ = {};
  const char* error_ = "";
};

/// Writes to a temporary file beside the path, and `commit` renames it onto the path. Until then
/// the old file stays whole. A failure removes the temporary file, and throws FileError. All memory
/// is allocated before that file is made.
class AtomicFile {
 public:
  explicit AtomicFile(const std::string& path) : path_(path), target_(path) {
    if (path.empty() || path.find('\0') != std::string::npos) refuse("that is not a file's name");
    piece_.reset(piece_bytes);
    follow_links();
    folder_ = beside_target(".");
    FileStatus old = {};
    if (read_status(target_, old)) {
      create_like(old);
    } else {
      require(errno == ENOENT);
      create_temporary(0666);
    }
  }
  AtomicFile(const AtomicFile&) = delete;
  AtomicFile& operator=(const AtomicFile&) = delete;
  ~AtomicFile() { discard(); }

  void write(std::span<const std::byte> bytes) {
    while (!bytes.empty()) {
      const Index taken = lesser(std::ssize(bytes), piece_bytes - waiting_);
      std::memcpy(piece_.data() + waiting_, bytes.data(), to_size(taken));
      waiting_ += taken;
      bytes = bytes.subspan(to_size(taken));
      if (waiting_ == piece_bytes) flush();
    }
  }

  void commit() {
    flush();
    require(fsync(file_.number()) == 0 && file_.close());
    require(std::rename(temporary_.c_str(), target_.c_str()) == 0);
    temporary_.clear();
    // Syncing the folder makes the rename survive a power cut. If it fails, a power cut may bring
    // back the old file, which is still whole.
    Descriptor folder;
    if (folder.open(folder_, O_RDONLY)) fsync(folder.number());
  }

 private:
  /// Linux caches a file in large pages only where writes are aligned to them. Whole pieces thus
  /// make saving faster, and loading too.
  static constexpr Index piece_bytes = Index{128} << 10;

  void flush() {
    std::span<const std::byte> bytes(piece_.data(), to_size(std::exchange(waiting_, 0)));
    while (!bytes.empty()) {
      const ssize_t written = ::write(file_.number(), bytes.data(), bytes.size());
      if (written < 0 && errno == EINTR) continue;
      if (written <= 0) refuse(std::strerror(written == 0 ? ENOSPC : errno));
      bytes = bytes.subspan(to_size(written));
    }
  }

  std::string beside_target(const std::string& name) const {
    return target_.substr(0, target_.rfind('/') + 1) + name;
  }

  /// Renaming onto a symbolic link would replace the link, and not the file that it names.
  void follow_links() {
    for (int links = 0; links < 40; ++links) {
      char next[PATH_MAX] = {};
      if (readlink(target_.c_str(), next, sizeof next - 1) <= 0) return;
      target_ = next[0] == '/' ? std::string(next) : beside_target(next);
    }
    refuse(std::strerror(ELOOP));
  }

  void create_temporary(mode_t mode) {
    static std::atomic<unsigned> serial = 0;
    while (true) {
      std::string name = beside_target(join({".kvattn-", getpid(), "-", serial++, ".tmp"}));
      if (file_.open(name, O_WRONLY | O_CREAT | O_EXCL, mode)) {
        temporary_ = std::move(name);
        return;
      }
      require(errno == EEXIST);
    }
  }

  /// A prompt may be private, so the new file never grants more access than the old one. It starts
  /// with an owner-only mode, which also masks any entries inherited from the folder's default ACL.
  void create_like(const FileStatus& old) {
    if (!S_ISREG(old.st_mode)) refuse("it is not a regular file");
    const std::span scratch(piece_.data(), to_size(piece_bytes));  // twice the longest ACL
    const Index acl_bytes = read_acl(target_, scratch);
    require(acl_bytes >= 0);
    Access access({old.st_uid, old.st_gid}, old.st_mode, scratch.first(to_size(acl_bytes)));

    create_temporary(old.st_mode & S_IRWXU);
    if (ownership().group != old.st_gid) {
      check_change(fchown(file_.number(), static_cast<uid_t>(-1), old.st_gid) == 0);
    }
    // Set permissions before changing the owner too, as the saver may have no right to afterwards.
    permit(access);
    if (ownership().user != old.st_uid &&
        check_change(fchown(file_.number(), old.st_uid, static_cast<gid_t>(-1)) == 0)) {
      permit(access);
    }
  }

  Ownership ownership() {
    FileStatus status = {};
    require(read_status(file_.number(), status));
    return {status.st_uid, status.st_gid};
  }

  /// Gives the file as much of `access` as is safe with the owner and the group that it has.
  void permit(Access& access) {
    const Permissions permissions = access.permissions_for(ownership());
    // A mode would unmask an inherited ACL. A list replaces it, and sets the mode in the same step.
    if (permissions.needs_acl || may_have_acl(file_.number())) {
      check_change(write_acl(file_.number(), permissions.acl));
    } else {
      check_change(fchmod(file_.number(), static_cast<mode_t>(permissions.mode)) == 0);
    }
  }

  /// Returns whether a change of ownership or permissions succeeded. Failure is tolerated if the
  /// saver lacks the right, the file system lacks support, or a container does not map the id; the
  /// file then keeps its stricter permissions. Other failures, such as a full disk, end the save.
  bool check_change(bool succeeded) {
    require(succeeded || errno == EPERM || errno == EACCES || errno == ENOTSUP || errno == ENOSYS ||
            errno == EINVAL);
    return succeeded;
  }

  /// Ends the save, with the cause in errno, unless the condition holds.
  void require(bool condition) {
    if (!condition) refuse(std::strerror(errno));
  }

  void discard() {
    if (!temporary_.empty()) unlink(std::exchange(temporary_, {}).c_str());
  }

  [[noreturn]] void refuse(const char* cause) {
    discard();  // here, because without exceptions no destructor runs
    fail<FileError>({"cannot save '", path_, "': ", cause});
  }

  std::string path_;
  std::string target_;
  std::string folder_;
  std::string temporary_;
  Descriptor file_;
  Buffer<std::byte> piece_;
  Index waiting_ = 0;  // bytes in the piece
};

}  // namespace kvattn::detail::inline KVATTN_ABI
