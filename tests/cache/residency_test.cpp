// What a cache takes of the machine's memory, as Linux reports it.
#ifdef __linux__
#include <sys/mman.h>
#include <sys/sysinfo.h>
#include <unistd.h>

#include <fstream>
#include <numeric>
#include <sstream>

#include "support/files.hpp"
#include "support/residency.hpp"
#include "support/subjects.hpp"

namespace kvattn::tests {
namespace {

using tests::resident_bytes;

constexpr Index mebibyte = Index{1} << 20;

template <class Cache>
Index resident_bytes(const Cache& cache) {
  return resident_bytes(cache.view().keys.planes.codes, cache.bytes());
}

/// The system's records of some addresses, and what they have in huge pages.
struct Mappings {
  Index count = 0;
  Index huge_bytes = 0;

  Mappings(const std::byte* start, Index bytes) {
    const detail::Range all{detail::address_of(start), detail::address_of(start) + bytes};
    std::ifstream maps("/proc/self/smaps");
    bool inside = false;
    for (std::string line; std::getline(maps, line);) {
      detail::Range range;
      char dash = 0;
      if (std::istringstream(line) >> std::hex >> range.first >> dash >> range.end && dash == '-') {
        inside = !range.within(all).empty();
        count += inside ? 1 : 0;
      }
      if (inside && line.starts_with("AnonHugePages:")) {
        huge_bytes += 1024 * std::stol(line.substr(14));
      }
    }
  }

  template <class Cache>
  explicit Mappings(const Cache& cache) : Mappings(cache.view().keys.planes.codes, cache.bytes()) {}
};

/// Appends zeros to the first `sequences`, by turns, in chunks of `chunk`.
template <class Cache>
void append_zeros(Cache& cache, Index sequences, Index tokens, Index chunk) {
  const Tensor zeros(chunk, cache.shape().heads, cache.shape().key_dim);
  for (Index i = 0; i < sequences * tokens / chunk; ++i) cache.append(i % sequences, zeros, zeros);
}

TEST(Residency, GrowsOnlyAsACacheIsFilled) {
  AnyDenseCache cache = make_cache({U8<32>::format}, {F16::format}, {2, 64}, {1, 4096, false});
  EXPECT_EQ(resident_bytes(cache), 0);
  append_zeros(cache, 1, 2048, 2048);
  EXPECT_LT(resident_bytes(cache), cache.bytes() * 6 / 10);
  append_zeros(cache, 1, 2048, 2048);
  EXPECT_GE(resident_bytes(cache), cache.bytes() * 99 / 100);
}

TEST(Residency, FollowsWhatIsWrittenWhateverTheCapacity) {
  if (sysconf(_SC_PAGESIZE) != 4096) GTEST_SKIP() << "the bound is for pages of 4 KiB";
  struct Case {
    Format format;
    Index token_bytes;
    Index sequences;
    Index capacity;
    Index tokens;
  };
  for (const Case& of : {Case{U8<32>::format, 2304, 1, 131072, 100},
                         {F16::format, 4096, 32, 8192, 20},
                         {F16::format, 4096, 128, 64, 20},
                         {F16::format, 4096, 1, 131072, 4500}}) {
    for (const Layout& layout :
         {Tiled::layout, Order<0, 2, 1, 3>::layout, Order<1, 2, 0, 3>::layout}) {
      const StoreChoice store{of.format, layout};
      SCOPED_TRACE(::testing::Message() << of.tokens << " tokens in " << store.name());
      const Index most = of.sequences * of.tokens * of.token_bytes * 5 / 2 + mebibyte;
      AnyDenseCache dense = make_cache(store, store, {8, 128}, {of.sequences, of.capacity});
      for (int round = 0; round < 3; ++round) {  // writing the same place again counts once
        for (Index i = 0; i < of.sequences; ++i) dense.truncate(i, 0);
        append_zeros(dense, of.sequences, of.tokens, 20);
      }
      EXPECT_LE(resident_bytes(dense), most);
      if (!detail::is_slot_outermost(layout)) continue;
      AnyPagedCache paged = detail::with_sequences(
          make_paged_cache(to_config(store, store), {8, 128}, {.pages = 4096}), of.sequences);
      append_zeros(paged, of.sequences, of.tokens, 20);
      EXPECT_LE(resident_bytes(paged), most);
    }
  }
}

TEST(Residency, ShrinkGivesBackWhatWasCutOrReleased) {
  for (const StoreChoice& store : {StoreChoice{F16::format},
                                   {U8<32>::format, Order<0, 2, 1, 3>::layout},
                                   {U8<32>::format, Order<1, 2, 0, 3>::layout},
                                   {Compact4::format}}) {
    SCOPED_TRACE(store.name());
    AnyDenseCache dense = make_cache(store, store, {8, 128}, {2, 2048});
    append_zeros(dense, 2, 2048, 512);
    for (const Index sequence : {0, 1}) dense.truncate(sequence, 512);
    dense.shrink();
    EXPECT_LT(resident_bytes(dense), dense.bytes() * 55 / 100);
    for (const Index sequence : {0, 1}) dense.truncate(sequence, 0);
    dense.shrink();
    EXPECT_EQ(resident_bytes(dense), 0);

    const PagedSize size{.pages = 64, .sequences = 0};
    AnyPagedCache paged =
        detail::with_sequences(make_paged_cache(to_config(store, store), {8, 128}, size), 2);
    const Index bytes = paged_cache_bytes(to_config(store, store), {8, 128}, size);
    const auto resident = [&] { return resident_bytes(paged.view().keys.planes.codes, bytes); };
    append_zeros(paged, 2, 2048, 512);
    paged.release(0);
    paged.shrink();
    if (detail::is_slot_outermost(store.layout)) {
      EXPECT_LT(resident(), bytes * 55 / 100);
    }
    paged.release(1);
    paged.shrink();
    EXPECT_EQ(resident(), 0);
    paged.create(0);
    append_zeros(paged, 1, 20, 20);
    EXPECT_LT(resident(), mebibyte * 3 / 2);
  }
}

TEST(HugePageSize, IsTheSystemsUnlessItsSettingIsNever) {
  const Folder folder;
  const auto size = [&] { return detail::os::read_huge_page_size((folder / "").c_str()); };
  EXPECT_EQ(size(), 0);
  write_file(folder / "enabled", "always [madvise] never\n");
  for (const Index mebibytes : {2, 512, 32}) {
    write_file(folder / "hpage_pmd_size", std::to_string(mebibytes * mebibyte) + "\n");
    EXPECT_EQ(size(), mebibytes * mebibyte);
  }
  write_file(folder / "enabled", "always madvise [never]\n");
  EXPECT_EQ(size(), 0);

  std::filesystem::create_directory(folder / "hugepages-32768kB");
  const auto with_own = [&](const char* setting) {
    write_file(folder / "hugepages-32768kB/enabled", setting);
    return size();
  };
  EXPECT_EQ(with_own("always [inherit] madvise never\n"), 0);
  EXPECT_EQ(with_own("always inherit [madvise] never\n"), 32 * mebibyte);
  write_file(folder / "enabled", "[always] madvise never\n");
  EXPECT_EQ(with_own("always inherit madvise [never]\n"), 0);
  EXPECT_EQ(with_own("always [inherit] madvise never\n"), 32 * mebibyte);
}

class HugePagesTest : public ::testing::Test {
 protected:
  void SetUp() override {
    if (detail::os::huge_page_size() != 2 * mebibyte) {
      GTEST_SKIP() << "the sizes are for huge pages of 2 MiB";
    }
    const detail::Memory memory(4 * mebibyte, detail::Paging::mixed);
    *memory.data() = std::byte{1};
    memory.make_huge(0, /*lasting=*/false);
    if (Mappings(memory.data(), memory.bytes()).huge_bytes == 0) {
      GTEST_SKIP() << "this system does not turn small pages into a huge one";
    }
  }
};

TEST_F(HugePagesTest, HoldALongContextHoweverItArrived) {
  constexpr Index tokens = 16384;
  constexpr Index written = tokens * 2048;
  for (const Layout& layout :
       {Tiled::layout, Order<0, 2, 1, 3>::layout, Order<0, 2, 3, 1>::layout}) {
    const StoreChoice store{F16::format, layout};
    SCOPED_TRACE(store.name());
    const Index capacity = layout == Order<0, 2, 3, 1>::layout ? tokens : 8 * tokens;
    AnyDenseCache dense = make_cache(store, store, {2, 256}, {.capacity = capacity});
    append_zeros(dense, 1, tokens, 8);
    EXPECT_GE(Mappings(dense).huge_bytes, written * 3 / 4);
    AnyPagedCache paged = make_paged_cache(to_config(store, store), {2, 256}, {.pages = 4096});
    paged.create(0);
    copy_sequence(dense, 0, paged, 0);
    EXPECT_GE(Mappings(paged).huge_bytes, written * 3 / 4);
  }
}

TEST_F(HugePagesTest, KeepWhatWasWrittenBefore) {
  Subject subject(detail::erase_maker([](const Shape& shape, Index sequences, Index capacity) {
                    return make_cache({F32::format}, {F32::format}, shape, {sequences, capacity});
                  }),
                  {{1, 256}}, {});
  subject.reset(1, 4096);
  for (int i = 0; i < 30; ++i) subject.append(0, subject.new_tokens(100));
  EXPECT_GT(Mappings(subject.cache().view().keys.planes.codes, 8 * mebibyte).huge_bytes, 0);
  expect_same_bits(subject.stored(0), subject.appended(0));
}

TEST_F(HugePagesTest, AreNotUsedIfTurnedOff) {
  AnyDenseCache cache = make_cache({F16::format}, {F16::format}, {8, 128}, {1, 4096, false});
  append_zeros(cache, 1, 4096, 4096);
  EXPECT_EQ(Mappings(cache).huge_bytes, 0);
}

TEST_F(HugePagesTest, NeedFewMappings) {
  AnyDenseCache cache = make_cache({F32::format}, {F32::format}, {50, 256}, {.capacity = 16384});
  append_zeros(cache, 1, 2048, 256);
  EXPECT_GE(Mappings(cache).huge_bytes, 180 * mebibyte);
  EXPECT_LT(Mappings(cache).count, 140);  // and not two for each of the 100 runs
}

TEST(Residency, ACacheMayBeLargerThanTheMachine) {
  int overcommit = 0;
  std::ifstream("/proc/sys/vm/overcommit_memory") >> overcommit;
  if (overcommit == 2) GTEST_SKIP() << "this system counts what is reserved as used";
  struct sysinfo machine = {};
  ASSERT_EQ(sysinfo(&machine), 0);
  const Index tokens = 3 * static_cast<Index>(machine.totalram + machine.totalswap) / 4096;
  AnyDenseCache dense = make_dense_cache({}, {8, 128}, {.capacity = tokens});
  AnyPagedCache paged = make_paged_cache({}, {8, 128}, {.pages = tokens / 64});
  paged.create(0);
  append_zeros(dense, 1, 10, 10);
  append_zeros(paged, 1, 10, 10);
  EXPECT_EQ(dense.length(0) + paged.length(0), 20);
  EXPECT_LT(resident_bytes(dense) + resident_bytes(paged), 4 * mebibyte);
}

TEST(Residency, BeamsHaveOnlyTheirOwnTailsAndGiveThemBack) {
  constexpr Index beams = 100;
  const Index tail = Index{192 + 192} * 8 * 128 * 2;
  AnyPagedCache cache = make_paged_cache(to_config({U4<ByChannel>::format}, {U4<32>::format}),
                                         {8, 128}, {.pages = 8});
  const Index empty = cache.bytes();
  cache.create(0);
  append_zeros(cache, 1, 128, 128);
  for (Index id = 1; id < beams; ++id) cache.fork(0, id);
  const auto tails = [&] {
    std::vector<std::byte*> all;
    for (const detail::NamedSequence& beam : cache.view().owner.sequences) {
      all.push_back(beam.exact);
    }
    std::ranges::sort(all);
    return all;
  };
  const std::vector<std::byte*> before = tails();
  std::vector<Index> ids(beams);
  std::iota(ids.begin(), ids.end(), 0);
  std::vector<Index> parents(ids.rbegin(), ids.rend());
  parents[3] = 50;
  cache.reorder(ids, parents);
  EXPECT_EQ(tails(), before);
  EXPECT_EQ(cache.bytes(), empty + (beams - 1) * tail);
  for (const Index id : ids) cache.release(id);
  EXPECT_EQ(cache.bytes(), empty);
  for (std::byte* const first : before) EXPECT_EQ(resident_bytes(first, tail), 0);
}

TEST(Residency, ManyTailsNeedFewMappingsAndFewSparesStay) {
  constexpr Index sequences = 200000;  // more than a process may have mappings
  AnyPagedCache cache =
      make_paged_cache(to_config({U4<ByChannel>::format}, {U4<32>::format}), {1, 32}, {.pages = 8});
  for (Index id = 0; id < sequences; ++id) cache.create(id);
  append_zeros(cache, 1, 10, 10);
  std::vector<std::byte*> written;
  for (Index id = 1; id < sequences; id += 2) cache.release(id);
  for (Index id = 1; id < 100; id += 2) {
    cache.fork(0, id);
    written.push_back(cache.view().owner.sequences.find(id).exact);
  }
  for (Index id = 1; id < 100; id += 2) cache.release(id);
  const auto is_resident = [](std::byte* tail) { return resident_bytes(tail, 1) > 0; };
  EXPECT_EQ(std::ranges::count_if(written, is_resident), 4);
  EXPECT_LT(Mappings(nullptr, PTRDIFF_MAX).count, 5000);
}

}  // namespace
}  // namespace kvattn::tests
#endif
