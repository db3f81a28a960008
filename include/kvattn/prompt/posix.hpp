// The system's calls for files, with the differences between systems hidden.
#pragma once

#include <kvattn/core/index.hpp>

#include <fcntl.h>
#include <sys/stat.h>
#include <sys/uio.h>
#include <unistd.h>
#ifdef __linux__
#include <sys/xattr.h>
#endif

#include <cerrno>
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

namespace kvattn::detail::inline KVATTN_ABI {

using FileStatus = struct KVATTN_LARGE_FILE(stat);

/// These return false, and leave the cause in errno, on failure.
inline bool read_status(const std::string& path, FileStatus& to) {
  return KVATTN_LARGE_FILE(stat)(path.c_str(), &to) == 0;
}
inline bool read_status(int file, FileStatus& to) {
  return KVATTN_LARGE_FILE(fstat)(file, &to) == 0;
}

inline timespec modified(const FileStatus& status) {
#ifdef __APPLE__
  return status.st_mtimespec;
#else
  return status.st_mtim;
#endif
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
inline bool write_acl(int, std::span<const std::byte>) {
  errno = ENOTSUP;
  return false;
}
#endif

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
    number_ = KVATTN_LARGE_FILE(open)(path.c_str(), flags | O_CLOEXEC, mode);
    return number_ >= 0;
  }
  bool close() { return number_ < 0 || ::close(std::exchange(number_, -1)) == 0; }

  /// One pread or preadv call. They return the bytes read, or -1. `offset` must be within the file.
  Index read(Index offset, std::span<std::byte> to) const {
    return KVATTN_LARGE_FILE(pread)(number_, to.data(), to.size(), static_cast<Offset>(offset));
  }
  Index scatter(Index offset, std::span<const iovec> targets) const {
    return KVATTN_LARGE_FILE(preadv)(number_, targets.data(), static_cast<int>(targets.size()),
                                     static_cast<Offset>(offset));
  }

  int number() const { return number_; }

 private:
  using Offset = decltype(FileStatus::st_size);

  int number_ = -1;
};

}  // namespace kvattn::detail::inline KVATTN_ABI

#undef KVATTN_LARGE_FILE
