// A save on Windows removes the drafts that no process has open, and no other file.
#include <gtest/gtest.h>
#include <kvattn/core/system.hpp>

#include <vector>

#include "support/files.hpp"

namespace kvattn::tests {
namespace {

TEST(WindowsDrafts, OnlyAbandonedOnesAreRemoved) {
  const Folder folder;
  std::vector<std::byte> scratch(1 << 17);
  const std::string abandoned = folder / detail::os::draft_name(12, 3);
  for (const std::string& path : {abandoned + ".bak", folder / ".kvattn-12-3-456789.tmp"}) {
    write_file(path, "mine");
  }
  detail::os::Draft first;
  ASSERT_TRUE(first.create(folder / "a.kv", scratch));
  write_file(abandoned, "left by a killed save");

  detail::os::Draft second;
  ASSERT_TRUE(second.create(folder / "a.kv", scratch));
  EXPECT_FALSE(std::filesystem::exists(abandoned));
  EXPECT_EQ(folder.files(), 4);
  EXPECT_EQ(first.write(std::as_bytes(std::span("first", 5))), 5);
  EXPECT_TRUE(second.publish());
  EXPECT_TRUE(first.publish());
  EXPECT_EQ(read_file(folder / "a.kv"), "first");
  EXPECT_EQ(folder.files(), 3);
}

}  // namespace
}  // namespace kvattn::tests
