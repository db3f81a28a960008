// Random histories of the formats that encode tiles. After any of them, each tile's error is within
// a fixed multiple of one rounding, and forks, copies and files go on with the same bits.
#include "support/files.hpp"
#include "support/tails.hpp"

namespace kvattn::tests {
namespace {

/// Does the same to a dense sequence that stays where it is, and to a paged one that is moved
/// about.
class HistorySimulation {
 public:
  HistorySimulation(const StorePair& stores, Index window)
      : dense_(make_cache(stores.keys, stores.values, shape_, {1, capacity, false})),
        paged_(make_paged_cache(
            to_config(stores.keys, stores.values), shape_,
            {.pages = 2 * capacity / 64, .window = window, .keep_first = 130, .slack = 400})),
        roundings_{one_rounding(stores, shape_, &Tokens::keys),
                   one_rounding(stores, shape_, &Tokens::values)} {
    paged_.create(0);
  }

  Index cuts = 0;
  Index edits = 0;

  void step() {
    const Index kind = random_.between(0, 19);
    if (kind < 6) {
      grow(random_.between(0, kind < 2 ? 5 : 400));
    } else if (kind < 12) {
      // A few lengths come up again and again, and the shorter ones seldom.
      const Index prefix =
          std::max({random_.between(0, 5), random_.between(0, 5), random_.between(0, 5)});
      for (Index turns = random_.between(1, 4); turns-- > 0;) {
        grow(capacity - length());
        cut(59 + 100 * prefix);
      }
    } else if (kind < 14) {
      cut(length() - random_.between(0, 70));
    } else if (kind < 17) {
      const Index first =
          length() - random_.between(0, std::min(length(), kind == 14 ? 64 : capacity));
      const Index count = random_.between(0, 1) == 0 ? 64 : random_.between(1, 3);
      for (Index turns = random_.between(1, 20); turns-- > 0 && erase(first, first + count);) {
        grow(count);
      }
    } else {
      move_about();
    }
    check();
  }

 private:
  static constexpr Index capacity = 832;

  Index length() const { return tokens_.size(); }

  void grow(Index count) {
    const Tokens more =
        pool_.slice(random_.between(0, capacity), std::min(count, capacity - length()));
    append(dense_, 0, more);
    append(paged_, 0, more);
    tokens_.extend(more);
  }

  void cut(Index to) {
    if (!paged_.can_truncate(0, to)) return;
    dense_.truncate(0, to);
    paged_.truncate(0, to);
    tokens_ = tokens_.slice(0, to);
    ++cuts;
  }

  bool erase(Index first, Index end) {
    // Without its freed tokens, the paged sequence may take an edit that the dense one refuses.
    if (end > length() || !paged_.can_erase(0, first, end) || !dense_.can_erase(0, first, end)) {
      return false;
    }
    dense_.erase(0, first, end);
    paged_.erase(0, first, end);
    tokens_ = erased(tokens_, first, end);
    ++edits;
    return true;
  }

  void move_about() {
    const Index way = random_.between(0, 3);
    if (way == 0) {
      paged_ = paged_.clone();
      dense_.shrink();
      return;
    }
    way == 1 ? paged_.fork(0, 1) : paged_.create(1);
    if (way == 2) copy_sequence(paged_, 0, paged_, 1);
    if (way == 3) {
      save_prompt(folder_ / "a", {paged_}, 0);
      load_prompt(folder_ / "a", {paged_}, 1);
    }
    paged_.reorder({0, 1}, {1, 0});
    paged_.release(1);
  }

  void check() {
    const Tokens held = stored(dense_, 0);
    if (paged_.window() == 0) expect_same_bits(stored(paged_, 0), held);
    expect_within_three_roundings(held, 0);
    for (const detail::Range range : detail::find_sequence(paged_.view(), 0).extent.held()) {
      if (paged_.window() > 0) {
        expect_within_three_roundings(stored(paged_.view(), 0, range), range.first);
      }
    }
  }

  void expect_within_three_roundings(const Tokens& held, Index start) const {
    for (Index first = 0; first + 16 <= held.size(); first += 16) {
      const Tokens got = held.slice(first, 16);
      const Tokens expected = tokens_.slice(start + first, 16);
      ASSERT_LE(relative_error(got.keys, expected.keys), 3 * roundings_[0])
          << "at " << start + first;
      ASSERT_LE(relative_error(got.values, expected.values), 1.5 * roundings_[1])
          << "at " << start + first;
    }
  }

  const Shape shape_{1, 32};
  Random random_{7};
  const Tokens pool_ = random_.tokens(2 * capacity, shape_);
  Tokens tokens_ = pool_.slice(0, 0);
  AnyDenseCache dense_;
  AnyPagedCache paged_;
  double roundings_[2];
  Folder folder_;
};

class RandomHistory : public ::testing::TestWithParam<StorePair> {};

TEST_P(RandomHistory, LeavesEachTileWithinAFewRoundings) {
  for (const Index window : {0, 100}) {
    HistorySimulation simulation(GetParam(), window);
    for (int i = 0; i < 400; ++i) {
      simulation.step();
      ASSERT_FALSE(HasFailure()) << "in operation " << i << ", with window " << window;
    }
    EXPECT_GT(simulation.cuts, 150);
    EXPECT_GT(simulation.edits, 80);
  }
}

INSTANTIATE_TEST_SUITE_P(Tails, RandomHistory, ::testing::ValuesIn(stores_with_tails),
                         ::testing::PrintToStringParamName());

}  // namespace
}  // namespace kvattn::tests
