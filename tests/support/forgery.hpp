// Edits a prompt file and mends its checksums, as a faulty or hostile writer would.
#pragma once

#include <kvattn/prompt/checksum.hpp>

#include <cstring>
#include <string>

namespace kvattn::tests {

inline Index number_at(const std::string& file, std::size_t at) {
  Index number = 0;
  std::memcpy(&number, &file.at(at), sizeof number);
  return number;
}

inline void set_number(std::string& file, std::size_t at, Index number) {
  std::memcpy(&file.at(at), &number, sizeof number);
}

/// Where the description's checksum lies.
inline std::size_t description_end(const std::string& file) {
  const auto size = [&](std::size_t at) { return static_cast<std::size_t>(number_at(file, at)); };
  const std::size_t layers = size(8) < 3 ? 88 * size(16) : (88 + 104) * size(16) + 8;
  return 48 + layers + size(24) + 4 * size(32);
}

/// The keys and the values, with their checksum.
inline std::string body_of(const std::string& file) {
  return file.substr(description_end(file) + 8);
}

/// Mends each checksum that the file's own sizes place within it.
inline std::string with_checksums(std::string file) {
  const auto seal = [&](std::size_t first, std::size_t end) {
    if (end < first || end > file.size() || file.size() - end < 8) return false;
    detail::Checksum checksum;
    checksum.add(std::as_bytes(std::span(file).subspan(first, end - first)));
    set_number(file, end, static_cast<Index>(checksum.value()));
    return true;
  };
  if (!seal(0, 40)) return file;
  const std::size_t end = description_end(file);
  if (seal(48, end)) seal(end + 8, file.size() - 8);
  return file;
}

}  // namespace kvattn::tests
