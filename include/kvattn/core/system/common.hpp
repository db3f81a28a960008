// What the files of all systems have in common.
#pragma once

#include <kvattn/core/error.hpp>
#include <kvattn/core/text.hpp>

#include <atomic>
#include <string>

namespace kvattn::detail::inline KVATTN_ABI::os {

struct FileStatus {
  Index size = 0;
  Index modified[2] = {};  // the time of the last write, in the system's own two parts
  bool is_regular = false;

  bool operator==(const FileStatus&) const = default;
};

/// The system's words for an error.
struct Cause {
  char text[256] = {};
};

inline constexpr char draft_prefix[] = ".kvattn-";

/// It ends in a checksum of the two numbers, so that no file of the user's has it by chance.
inline std::string draft_name(Index writer, Index serial) {
  const Index checksum =
      (writer % 999'983 * 7'919 + serial % 999'979 * 104'729) % 899'981 + 100'000;
  return join({draft_prefix, writer, "-", serial, "-", checksum, ".tmp"});
}

/// A name that this process has not used. `writer` is below 10^15, and tells it from the others.
inline std::string new_draft_name(Index writer) {
  static std::atomic<unsigned> serial = 0;
  return draft_name(writer, serial++);
}

inline bool is_draft_name(std::string_view name) {
  if (!name.starts_with(draft_prefix)) return false;
  std::string_view numbers = name.substr(sizeof draft_prefix - 1);
  const Index writer = parse_count(take_until(numbers, "-"));
  const Index serial = parse_count(take_until(numbers, "-"));
  return writer >= 0 && serial >= 0 && name == draft_name(writer, serial);
}

}  // namespace kvattn::detail::inline KVATTN_ABI::os
