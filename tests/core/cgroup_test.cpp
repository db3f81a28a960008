// The limits of cgroups, from folders that are laid out as Linux's are.
#include <gtest/gtest.h>
#include <kvattn/core/system/cgroup.hpp>

#include "support/files.hpp"

namespace kvattn::tests {
namespace {

class Cgroups : public ::testing::Test {
 protected:
  void put(const std::string& name, const std::string& text) const {
    std::filesystem::create_directories(std::filesystem::path(root_ / name).parent_path());
    write_file(root_ / name, text + "\n");
  }

  void expect_limits(Index cpus, Index memory_bytes) const {
    const detail::os::CgroupLimits limits = detail::os::read_cgroup_limits(root_ / "");
    EXPECT_EQ(limits.cpus, cpus);
    EXPECT_EQ(limits.memory_bytes, memory_bytes);
  }

  Folder root_;
};

TEST_F(Cgroups, SetNoLimitsWhereThereAreNone) { expect_limits(INT64_MAX, INT64_MAX); }

TEST_F(Cgroups, GiveTheTightestOfNestedLimitsInVersion2) {
  put("proc/self/cgroup", "0::/pods/a:b/job");
  put("proc/self/mountinfo",
      "21 1 8:1 / / rw - ext4 /dev/sda1 rw\n"
      "30 21 0:26 / /sys/fs/cgroup rw,nosuid shared:4 - cgroup2 cgroup2 rw,nsdelegate");
  put("sys/fs/cgroup/pods/a:b/job/cpu.max", "max 100000");
  put("sys/fs/cgroup/pods/a:b/job/memory.max", "max");
  put("sys/fs/cgroup/pods/other/cpu.max", "1000 100000");
  expect_limits(INT64_MAX, INT64_MAX);
  put("sys/fs/cgroup/pods/cpu.max", "250000 100000");
  put("sys/fs/cgroup/pods/memory.max", "8589934592");
  put("sys/fs/cgroup/pods/a:b/cpu.max", "400000 50000");
  put("sys/fs/cgroup/pods/a:b/memory.max", "4294967296");
  expect_limits(3, Index{4} << 30);
  put("sys/fs/cgroup/pods/a:b/job/cpu.max", "10000 100000");
  expect_limits(1, Index{4} << 30);
}

TEST_F(Cgroups, AreReadAtTheRootOfANamespace) {
  put("proc/self/cgroup", "0::/");
  put("proc/self/mountinfo", "30 21 0:26 / /my\\040groups ro - cgroup2 cgroup rw");
  put("my groups/cpu.max", "200000 100000");
  put("my groups/memory.max", "1048576");
  expect_limits(2, 1 << 20);
  put("proc/self/cgroup", "0::/../outside");
  expect_limits(INT64_MAX, INT64_MAX);
}

TEST_F(Cgroups, AreReadInAContainersPartOfVersion1) {
  put("proc/self/cgroup", "5:cpuset:/\n4:memory:/box/7/job\n3:cpu,cpuacct:/box/7/task\n0::/");
  put("proc/self/mountinfo",
      "31 30 0:27 /box/7 /sys/fs/cgroup/cpu,cpuacct ro master:9 - cgroup cgroup rw,cpu,cpuacct\n"
      "32 30 0:28 /box/7 /sys/fs/cgroup/memory ro - cgroup cgroup rw,memory\n"
      "33 30 0:28 /box/7/j /elsewhere ro - cgroup cgroup rw,memory");
  put("elsewhere/memory.limit_in_bytes", "4096");
  put("sys/fs/cgroup/memory/task/memory.limit_in_bytes", "4096");
  put("sys/fs/cgroup/memory/memory.limit_in_bytes", "9223372036854771712");
  put("sys/fs/cgroup/cpu,cpuacct/task/cpu.cfs_quota_us", "-1");
  put("sys/fs/cgroup/cpu,cpuacct/task/cpu.cfs_period_us", "100000");
  expect_limits(INT64_MAX, INT64_MAX);
  put("sys/fs/cgroup/memory/job/memory.limit_in_bytes", "1048576");
  put("sys/fs/cgroup/cpu,cpuacct/cpu.cfs_quota_us", "200000");
  put("sys/fs/cgroup/cpu,cpuacct/cpu.cfs_period_us", "100000");
  expect_limits(2, 1 << 20);
}

}  // namespace
}  // namespace kvattn::tests
