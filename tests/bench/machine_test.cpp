// How many threads the tuner takes on CPUs other than this one.
#include "common/machine.hpp"

#include <gtest/gtest.h>

#include <numeric>

#include "../support/files.hpp"

namespace kvattn::bench {
namespace {

class LinuxCores : public ::testing::Test {
 protected:
  void write(const std::string& name, const std::string& line) const {
    const std::filesystem::path path = devices_ / name;
    create_directories(path.parent_path());
    tests::write_file(path, line + "\n");
  }
  void write(Index cpu, const std::string& name, const std::string& line) const {
    write("system/cpu/cpu" + std::to_string(cpu) + "/" + name, line);
  }

  Index fast_among(Index first, Index count) const {
    std::vector<Index> cpus(detail::to_size(count));
    std::iota(cpus.begin(), cpus.end(), first);
    return count_fast_cores(read_hardware_threads(devices_ / "", cpus));
  }

 private:
  tests::Folder devices_;
};

TEST_F(LinuxCores, AreIntelsPerformanceCores) {
  for (Index cpu = 0; cpu < 12; ++cpu) {
    write(cpu, "topology/thread_siblings_list",
          std::to_string(cpu / 2 * 2) + "-" + std::to_string(cpu / 2 * 2 + 1));
  }
  write("cpu_atom/cpus", "12-19,20,21");
  EXPECT_EQ(fast_among(0, 22), 6);
  EXPECT_EQ(fast_among(8, 8), 2);
  EXPECT_EQ(fast_among(14, 8), 8);  // a process that may use no others
}

TEST_F(LinuxCores, AreArmsBigCores) {
  EXPECT_EQ(fast_among(0, 8), 8);
  Index cpu = 0;
  for (const char* capacity : {"280", "280", "280", "280", "855", "855", "855", "1024"}) {
    write(cpu++, "cpu_capacity", capacity);
  }
  EXPECT_EQ(fast_among(0, 8), 4);
}

TEST(FastCores, AreThoseOfWindowsHighestClass) {
  EXPECT_EQ(count_fast_cores(std::vector<HardwareThread>{{0, 0}, {0, 0}, {1, 0}}), 2);
  EXPECT_EQ(count_fast_cores(std::vector<HardwareThread>{{0, 2}, {0, 2}, {1, 1}, {2, 0}}), 1);
}

TEST(FastCores, BoundTheThreads) {
  EXPECT_EQ(useful_threads(20, {.threads = 20, .fast_cores = 6}), 6);
  EXPECT_EQ(useful_threads(4, {.threads = 20, .fast_cores = 6}), 4);
  EXPECT_EQ(useful_threads(2, {.threads = 2, .fast_cores = 1}), 2);
  EXPECT_EQ(useful_threads(8, {.threads = 1, .fast_cores = 1}), 8);
  EXPECT_EQ(useful_threads(8, {}), 8);
}

}  // namespace
}  // namespace kvattn::bench
