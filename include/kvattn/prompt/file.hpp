// A file that is only read, and one that replaces another in a single step.
#pragma once

#include <kvattn/core/buffer.hpp>
#include <kvattn/core/system.hpp>

#include <cstring>
#include <span>
#include <string>
#include <utility>

namespace kvattn::detail::inline KVATTN_ABI {

inline bool is_file_name(const std::string& path) {
  return !path.empty() && path.find('\0') == std::string::npos;
}

/// A file to read. It is not mapped, because the process would be killed if another program
/// truncated a mapped file. A call that returns false has set `error()`.
class InputFile {
 public:
  bool open(const std::string& path) {
    if (!is_file_name(path)) return refuse({"that is not a file's name"});
    if (!file_.open(path) || !file_.read_status(status_)) return refuse(os::last_error());
    return status_.is_regular || refuse({"it is not a regular file"});
  }

  Index size() const { return status_.size; }
  const char* error() const { return error_.text; }

  bool read(Index offset, std::span<std::byte> to) {
    while (!to.empty()) {
      const Index got = file_.read(offset, to);
      if (got < 0) return refuse(os::last_error());
      if (got == 0) return refuse({"it was cut short meanwhile"});
      to = to.subspan(to_size(got));
      offset += got;
    }
    return true;
  }

  /// Tries to fill all the targets in one call, and returns how many bytes it read.
  Index scatter(Index offset, std::span<const os::Target> targets) const {
    return file_.scatter(offset, targets);
  }

  /// Whether nobody has written to it since it was opened.
  bool is_unchanged() {
    os::FileStatus now;
    if (!file_.read_status(now)) return refuse(os::last_error());
    return now == status_ || refuse({"another program wrote to it meanwhile"});
  }

 private:
  bool refuse(const os::Cause& error) {
    error_ = error;
    return false;
  }

  os::File file_;
  os::FileStatus status_;
  os::Cause error_;
};

/// Writes to a temporary file beside the path, and `publish` renames it onto the path. Until then
/// the old file stays whole. A prompt may be private, so the new file grants no more access than
/// the old one. A failure removes the temporary file, and throws FileError. All memory is allocated
/// before that file is made.
class AtomicFile {
 public:
  explicit AtomicFile(const std::string& path) : path_(path) {
    if (!is_file_name(path)) refuse("that is not a file's name");
    if (os::FileStatus old; os::read_status(path, old) && !old.is_regular) {
      refuse("it is not a regular file");
    }
    piece_.reset(piece_bytes);
    require(draft_.create(path, {piece_.data(), to_size(piece_bytes)}));
  }
  AtomicFile(const AtomicFile&) = delete;
  AtomicFile& operator=(const AtomicFile&) = delete;
  ~AtomicFile() { draft_.discard(); }

  void write(std::span<const std::byte> bytes) {
    while (!bytes.empty()) {
      const Index taken = lesser(std::ssize(bytes), piece_bytes - waiting_);
      std::memcpy(piece_.data() + waiting_, bytes.data(), to_size(taken));
      waiting_ += taken;
      bytes = bytes.subspan(to_size(taken));
      if (waiting_ == piece_bytes) flush();
    }
  }

  void publish() {
    flush();
    require(draft_.publish());
  }

 private:
  /// Linux caches a file in large pages only where writes are aligned to them. Whole pieces thus
  /// make saving faster, and loading too.
  static constexpr Index piece_bytes = Index{128} << 10;

  void flush() {
    std::span<const std::byte> bytes(piece_.data(), to_size(std::exchange(waiting_, 0)));
    while (!bytes.empty()) {
      const Index written = draft_.write(bytes);
      require(written >= 0);
      if (written == 0) refuse("the disk takes no more");
      bytes = bytes.subspan(to_size(written));
    }
  }

  /// Ends the save, with the system's last error, unless the condition holds.
  void require(bool condition) {
    if (!condition) refuse(os::last_error().text);
  }

  [[noreturn]] void refuse(const char* cause) {
    draft_.discard();  // here, because without exceptions no destructor runs
    fail<FileError>({"cannot save '", path_, "': ", cause});
  }

  std::string path_;
  os::Draft draft_;
  Buffer<std::byte> piece_;
  Index waiting_ = 0;  // bytes in the piece
};

}  // namespace kvattn::detail::inline KVATTN_ABI
