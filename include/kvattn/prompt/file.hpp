// Files on POSIX: one that is only read, and one that replaces another in a single step.
#pragma once

#include <kvattn/core/buffer.hpp>
#include <kvattn/core/error.hpp>

#include <fcntl.h>
#include <sys/stat.h>
#include <sys/uio.h>
#include <unistd.h>

#include <atomic>
#include <cerrno>
#include <climits>
#include <cstring>
#include <span>
#include <string>
#include <utility>

namespace kvattn::detail::inline KVATTN_ABI {

class Descriptor {
 public:
  Descriptor() = default;
  Descriptor(const Descriptor&) = delete;
  Descriptor& operator=(const Descriptor&) = delete;
  ~Descriptor() { close(); }

  /// These return false, and leave the cause in errno, on failure.
  bool open(const std::string& path, int flags, mode_t mode = 0) {
    if (path.find('\0') != std::string::npos) {
      errno = EINVAL;
      return false;
    }
    number_ = ::open(path.c_str(), flags | O_CLOEXEC, mode);
    return number_ >= 0;
  }
  bool close() { return number_ < 0 || ::close(std::exchange(number_, -1)) == 0; }

  int number() const { return number_; }

 private:
  int number_ = -1;
};

/// It is read, not mapped: a mapped file that another program cuts short would kill this one.
/// Nothing here throws; a call that returns false has set `error()`.
class InputFile {
 public:
  bool open(const std::string& path) {
    // Without blocking, as the path may name a pipe.
    if (!file_.open(path, O_RDONLY | O_NONBLOCK) || fstat(file_.number(), &status_) != 0) {
      return refuse(std::strerror(errno));
    }
    return S_ISREG(status_.st_mode) || refuse("it is not a regular file");
  }

  Index size() const { return status_.st_size; }
  const char* error() const { return error_; }

  bool read(Index offset, std::span<std::byte> to) {
    while (!to.empty()) {
      const ssize_t got = pread(file_.number(), to.data(), to.size(), offset);
      if (got < 0 && errno == EINTR) continue;
      if (got <= 0) return refuse(got == 0 ? "it was cut short meanwhile" : std::strerror(errno));
      to = to.subspan(to_size(got));
      offset += got;
    }
    return true;
  }

  /// One try at filling the targets in turn. Returns the bytes that it read, or -1.
  Index scatter(Index offset, std::span<const iovec> targets) const {
    return preadv(file_.number(), targets.data(), static_cast<int>(targets.size()), offset);
  }

  /// Whether nobody has written to it since it was opened.
  bool is_unchanged() {
    struct stat now = {};
    if (fstat(file_.number(), &now) != 0) return refuse(std::strerror(errno));
    const bool same = now.st_size == size() && modified(now).tv_sec == modified(status_).tv_sec &&
                      modified(now).tv_nsec == modified(status_).tv_nsec;
    return same || refuse("another program wrote to it meanwhile");
  }

 private:
  static timespec modified(const struct stat& status) {
#ifdef __APPLE__
    return status.st_mtimespec;
#else
    return status.st_mtim;
#endif
  }

  bool refuse(const char* error) {
    error_ = error;
    return false;
  }

  Descriptor file_;
  struct stat status_ = {};
  const char* error_ = "";
};

/// Bytes go to a temporary file beside the path, which `commit` then takes the place of. Until then
/// the old file stays whole. A failure removes the temporary file, and throws FileError. All memory
/// is allocated before that file is made.
class AtomicFile {
 public:
  explicit AtomicFile(const std::string& path) : path_(path), target_(path) {
    if (path.empty() || path.find('\0') != std::string::npos) refuse("that is not a file's name");
    piece_.reset(piece_bytes);
    follow_links();
    folder_ = beside_target(".");
    struct stat old = {};
    const bool exists = stat(target_.c_str(), &old) == 0;
    if (exists && !S_ISREG(old.st_mode)) refuse("it is not a regular file");
    // A prompt may be private, so the new file is never more open than the old one.
    create_temporary(exists ? old.st_mode & 0777 : 0666);
    if (exists) fchmod(file_.number(), old.st_mode & 0777);  // some file systems have no modes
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
    if (fsync(file_.number()) != 0 || !file_.close() ||
        std::rename(temporary_.c_str(), target_.c_str()) != 0) {
      refuse(std::strerror(errno));
    }
    temporary_.clear();
    // This makes the new name outlast a power cut. Without it, the old file would be back, whole.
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
      if (errno != EEXIST) refuse(std::strerror(errno));
    }
  }

  void discard() {
    if (!temporary_.empty()) unlink(std::exchange(temporary_, {}).c_str());
  }

  [[noreturn]] void refuse(const char* cause) {
    discard();  // now, as there may be no exceptions to unwind with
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
