// Keeps the best of a stream of scored entries, in memory for about twice as many.
//
// Entries come in rising order, and stay in it. Whenever the memory is full, the list is cut down
// to its best, and from then on admits only what beats the worst of those. Of equal scores the
// earlier entry is the better, so the result is the same however the stream is cut and merged.
#pragma once

#include <kvattn/view/kernels.hpp>

namespace kvattn::detail::inline KVATTN_ABI {

/// A score as an integer of the same order, so that no compiler flag changes a comparison.
using Grade = std::int32_t;

inline constexpr Grade hidden_grade = -infinity_bits;
inline constexpr Grade top_grade = INT32_MAX;  // that of no number

/// Both zeros have the same. A NaN has one beyond those of the infinities.
KVATTN_INLINE Grade grade_of(float score) {
  const auto bits = bits_as<std::int32_t>(score);
  return bits < 0 ? -(bits & INT32_MAX) : bits;
}

/// It views its memory.
class TopList {
 public:
  /// The 32-bit words of a list that keeps so many.
  static Index words_for(Index most) { return head_words + 2 * room_for(most); }

  TopList(std::int32_t* memory, Index most)
      : most_(most),
        size_(memory[0]),
        threshold_(memory[1]),
        grades_(memory + head_words),
        entries_(grades_ + room_for(most)) {}

  void clear() const {
    size_ = 0;
    threshold_ = most_ > 0 ? hidden_grade : top_grade;
  }

  /// Adds up to a tile of rising entries. The first may be the last one that was added, which then
  /// has the better of its two grades.
  KVATTN_KERNEL void add(const Grade* grades, const std::int32_t* entries, Index count) const {
    KVATTN_ASSERT(count > 0 && count <= tile_tokens);
    Index i = 0;
    if (size_ > 0 && entries_[size_ - 1] == entries[0]) {
      Grade& last = grades_[size_ - 1];
      last = grades[0] > last ? grades[0] : last;
      i = 1;
    }
    if (size_ + count > room_for(most_)) cut();
    size_ = static_cast<std::int32_t>(append(grades, entries, {i, count}, threshold_, size_));
  }

  /// Adds the entries of a list that come after its own.
  void add(const TopList& later) const {
    for (Index i = 0; i < later.size_; i += tile_tokens) {
      add(later.grades_ + i, later.entries_ + i, lesser(tile_tokens, later.size_ - i));
    }
  }

  std::span<const std::int32_t> best() const {
    cut();
    return {entries_, to_size(size_)};
  }

 private:
  static constexpr Index head_words = cache_line / sizeof(std::int32_t);

  static Index room_for(Index most) { return round_up(2 * most, tile_tokens) + 4 * tile_tokens; }

  /// Puts those of `some` entries that are above a threshold after its first `size`, without a
  /// branch. Returns the new size.
  KVATTN_STEP Index append(const Grade* grades, const std::int32_t* entries, Range some,
                           Index threshold, Index size) const {
    KVATTN_UNROLL_BY(4)
    for (Index i = some.first; i < some.end; ++i) {
      const Grade grade = grades[i];
      entries_[size] = entries[i];
      grades_[size] = grade;
      size -= (threshold - grade) >> 63;
    }
    return size;
  }

  /// Keeps the best. It bisects the grades, as counting takes no branch and fills whole vectors.
  KVATTN_KERNEL KVATTN_NOINLINE void cut() const {
    const Index size = size_;
    if (size <= most_) return;
    const Index padded = round_up(size, tile_tokens);
    for (Index i = size; i < padded; ++i) grades_[i] = hidden_grade;
    Index low = hidden_grade;  // too many are above it
    Index high = top_grade;
    Index ties = most_;  // how many may stay beside those that are above `high`
    while (high - low > 1 && ties > 0) {
      const Index middle = low + (high - low) / 2;
      const Index above = kernels().count_above(grades_, padded, static_cast<Grade>(middle));
      (above > most_ ? low : high) = middle;
      if (above <= most_) ties = most_ - above;
    }
    Index tied_end = 0;  // those stay that lie before it
    for (; ties > 0; ++tied_end) ties -= grades_[tied_end] == high ? 1 : 0;
    const Index early = append(grades_, entries_, {0, tied_end}, high - 1, 0);
    append(grades_, entries_, {tied_end, size}, high, early);
    size_ = static_cast<std::int32_t>(most_);
    threshold_ = static_cast<Grade>(high);
  }

  Index most_;
  std::int32_t& size_;
  Grade& threshold_;  // which a new entry must beat
  Grade* grades_;
  std::int32_t* entries_;
};

}  // namespace kvattn::detail::inline KVATTN_ABI
