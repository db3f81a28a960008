// Tokens whose keys depend on more than their ids, and how far two sequences agree in those.
#pragma once

#include <kvattn/core/buffer.hpp>

namespace kvattn {

/// The tokens from `first` up to `end`, such as an image's. A prefix has all of them or none.
struct TokenMark {
  Index first = 0;
  Index end = 0;
  /// A hash of what else they depend on. With 0, they and all later tokens are never reused.
  std::uint64_t key = 0;
};

}  // namespace kvattn

namespace kvattn::detail::inline KVATTN_ABI {

/// A sequence's marks, which rise and do not overlap.
struct Marks : std::span<const TokenMark> {
  Marks() = default;
  Marks(std::span<const TokenMark> all) : std::span<const TokenMark>(all) {}

  bool are_sound() const {
    Index least = 0;
    for (const TokenMark& mark : *this) {
      if (mark.first < least || mark.end <= mark.first || mark.end > largest_size) return false;
      least = mark.end;
    }
    return true;
  }

  /// How many of them start before a position.
  Index count_before(Index position) const {
    Index count = std::ssize(*this);
    while (count > 0 && (*this)[to_size(count - 1)].first >= position) --count;
    return count;
  }

  Marks before(Index position) const { return first(to_size(count_before(position))); }
  Marks from(Index position) const { return subspan(to_size(count_before(position))); }

  bool overlap(Range tokens) const {
    const Index count = count_before(tokens.end);
    return count > 0 && (*this)[to_size(count - 1)].end > tokens.first;
  }

  /// The greatest length, up to `wanted`, that does not end within a mark.
  Index whole_prefix(Index wanted) const {
    return overlap({wanted, wanted}) ? (*this)[to_size(count_before(wanted) - 1)].first : wanted;
  }

  /// No token from here on may be reused.
  Index first_private() const {
    for (const TokenMark& mark : *this) {
      if (mark.key == 0) return mark.first;
    }
    return largest_size;
  }

  /// The first token whose mark differs between the two lists.
  Index first_difference(Marks other) const {
    for (std::size_t i = 0; i < size() || i < other.size(); ++i) {
      const TokenMark a = i < size() ? (*this)[i] : TokenMark{largest_size};
      const TokenMark b = i < other.size() ? other[i] : TokenMark{largest_size};
      if (a.first != b.first || a.end != b.end || a.key != b.key) return lesser(a.first, b.first);
    }
    return largest_size;
  }
};

}  // namespace kvattn::detail::inline KVATTN_ABI
