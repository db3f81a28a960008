// What Linux's settings say of its transparent huge pages.
#pragma once

#include <kvattn/core/text.hpp>

#include <fcntl.h>
#include <unistd.h>

#include <cstdio>

namespace kvattn::detail::inline KVATTN_ABI::os {

/// A small file of settings. It allocates nothing, and is empty if it cannot be read.
class SettingFile {
 public:
  SettingFile(const char* folder, const char* name) {
    char path[512];
    if (std::snprintf(path, sizeof path, "%s/%s", folder, name) >= int{sizeof path}) return;
    const int file = open(path, O_RDONLY | O_CLOEXEC);
    if (file < 0) return;
    size_ = greater(0, read(file, text_, sizeof text_));
    close(file);
  }

  std::string_view line() const { return trimmed({text_, to_size(size_)}, "\n"); }

  /// The word in brackets, as in "always [madvise] never".
  std::string_view choice() const {
    std::string_view rest = line();
    take_until(rest, "[");
    return take_until(rest, "]");
  }

 private:
  char text_[128] = {};
  Index size_ = 0;
};

/// It is 2 MiB with pages of 4 KiB, 32 MiB with 16, and 512 MiB with 64. It is 0 where the setting
/// is "never", which MADV_COLLAPSE would override. A size's own setting, where the kernel has one,
/// comes before the general one.
KVATTN_COLD inline Index read_huge_page_size(const char* folder) {
  constexpr Index largest = Index{1} << 30;  // `HugePages` counts its bytes in 32 bits
  const Index size = parse_count(SettingFile(folder, "hpage_pmd_size").line());
  if (size < 1 || size > largest) return 0;
  char name[64];
  std::snprintf(name, sizeof name, "hugepages-%dkB/enabled", static_cast<int>(size / 1024));
  SettingFile setting(folder, name);
  if (setting.choice().empty() || setting.choice() == "inherit") setting = {folder, "enabled"};
  return setting.choice().empty() || setting.choice() == "never" ? 0 : size;
}

}  // namespace kvattn::detail::inline KVATTN_ABI::os
