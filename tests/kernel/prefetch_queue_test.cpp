// The queue of lines to prefetch, and the loops that empty it as they read.
#include <gtest/gtest.h>
#include <kvattn/kernel/prefetch.hpp>

#include <algorithm>
#include <vector>

namespace kvattn::tests::queues {
namespace {

using detail::PrefetchQueue;
using detail::TileLines;

/// A queue with a set of lines for each of some numbers of steps, in other blocks and planes.
struct Queued {
  std::byte memory[6] = {};
  detail::Planes blocks[2] = {{memory, memory + 1, memory + 2},
                              {memory + 3, memory + 4, memory + 5}};
  std::vector<TileLines> lines;
  std::vector<Index> addresses;  // of each step's first line
  PrefetchQueue queue;

  explicit Queued(const std::vector<Index>& sets) {
    constexpr Index head = 3;
    for (const Index steps : sets) {
      const Index i = std::ssize(lines);
      const Index plane = 2 * i;
      const TileLines own{{640 * i, steps, 64 * (i + 1), 256 * (i + 1)},
                          plane * Index{sizeof(std::byte*)},
                          100'000 * (i + 1)};
      lines.push_back(own);
      const Index first = detail::address_of(memory + plane) + head * own.head_stride + 640 * i;
      for (Index s = 0; s < steps; ++s) addresses.push_back(first + s * own.lines.step_stride);
    }
    queue = {
        .next = lines.data(), .end = lines.data() + lines.size(), .blocks = blocks, .head = head};
    queue.advance();
  }
  Queued(const Queued&) = delete;
  Queued& operator=(const Queued&) = delete;

  void expect_taken(Index steps) const {
    const Index left = std::max<Index>(std::ssize(addresses) - steps, 0);
    ASSERT_EQ(queue.steps(), left);
    if (left == 0) return;
    ASSERT_EQ(queue.present.first, addresses[detail::to_size(steps)]);
    ASSERT_EQ(queue.third_line, 2 * queue.present.line_stride);
  }
};

std::vector<std::vector<Index>> some_queues() {
  return {{}, {1}, {4}, {3, 1, 6}, {8, 4, 12}, {5, 200}};
}

TEST(PrefetchQueue, StepsThroughEachSetOfLinesAndThenStaysEmpty) {
  for (const std::vector<Index>& sets : some_queues()) {
    Queued queued(sets);
    for (Index taken = 0; taken < std::ssize(queued.addresses) + 3; ++taken) {
      queued.expect_taken(taken);
      detail::prefetch_step(queued.queue);
    }
    Queued other(sets);
    detail::prefetch_steps(other.queue, 5);
    other.expect_taken(5);
    detail::prefetch_rest(other.queue);
    EXPECT_EQ(other.queue.steps(), 0);
  }
}

/// The steps that are gone after so many `turns` of `each`. A turn stays within one set of lines.
Index steps_after(const std::vector<Index>& sets, Index turns, Index each) {
  Index taken = 0;
  for (const Index steps : sets) {
    const Index own = std::min(turns, detail::ceil_div(steps, each));
    taken += std::min(own * each, steps);
    turns -= own;
  }
  return taken;
}

/// `turns(count)` is how often so many reads prefetch, and `each` the steps that they then take.
template <Index Bytes, class Turns>
void check_pace(Index each, Turns turns) {
  for (const std::vector<Index>& sets : some_queues()) {
    for (Index count = 0; count < 40; ++count) {
      SCOPED_TRACE(::testing::Message() << count << " reads of " << Bytes << " bytes");
      Queued queued(sets);
      queued.queue.into_l1 = count % 3 == 0;
      Index reads = 0;
      detail::read_at_pace<Bytes>(queued.queue, count, [&](Index i) { EXPECT_EQ(i, reads++); });
      ASSERT_EQ(reads, count);
      queued.expect_taken(steps_after(sets, turns(count), each));
    }
  }
}

TEST(PrefetchQueue, ALoopReadsEachIndexOnceAndTakesAStepForEveryFourLines) {
  check_pace<16>(1, [](Index count) { return (count + 15) / 16; });
  check_pace<64>(1, [](Index count) { return (count + 3) / 4; });
  check_pace<96>(1, [](Index count) { return (count + 3) / 4; });  // as the power of two below
  check_pace<128>(1, [](Index count) { return count / 2; });
  check_pace<256>(1, [](Index count) { return count; });
  check_pace<1024>(4, [](Index count) { return count; });
}

TEST(PrefetchQueue, ALoopOfItsOwnKeepsTheSamePace) {
  Queued slow({3, 1, 60});
  Queued fast({3, 1, 60});
  for (Index i = 0; i < 40; ++i) {
    detail::keep_pace<32>(slow.queue, i);
    slow.expect_taken(i / 8 + 1);
    detail::keep_pace<512>(fast.queue, i);
    fast.expect_taken(2 * (i + 1));
  }
}

TEST(PrefetchQueue, ALoopThatIsCompiledOnceTakesItsShareOfTheSteps) {
  for (const Index quarters : {0, 1, 3, 4}) {
    Queued queued({3, 1, 60});
    queued.queue.rate = quarters * detail::full_rate / 4;
    Index reads = 0;
    detail::read_at_pace<512, /*Twice=*/false>(queued.queue, 40, [&](Index i) {
      EXPECT_EQ(i, reads++);
      queued.expect_taken(2 * (reads * quarters / 4));
    });
    EXPECT_EQ(reads, 40);
  }
}

}  // namespace
}  // namespace kvattn::tests::queues
