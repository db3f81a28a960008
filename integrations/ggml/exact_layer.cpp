#include "exact_layer.hpp"

#include <kvattn/view/external.hpp>

#include <algorithm>
#include <bit>
#include <cstring>
#include <utility>

namespace kvattn::ggml {
namespace {

constexpr Index half_bytes = sizeof(Half);

}  // namespace

ExactLayer::~ExactLayer() {
  for (const Token& token : tokens_) pool_.give_back(token.copy);
}

Index ExactLayer::copy_bytes(const CacheSides& sides) {
  Index bytes = 0;
  for (const CacheSide& side : sides) bytes += side.numbers * half_bytes + side.row_bytes() + 1;
  return detail::spread(detail::round_up(bytes, detail::cache_line));
}

Index ExactLayer::halves_at(std::size_t side) const {
  return half_bytes * ((side > 0 ? sides_[0].numbers : 0) + (side > 1 ? sides_[1].numbers : 0));
}

Index ExactLayer::bytes_at(std::size_t side) const {
  return halves_at(2) + (side > 0 ? sides_[0].row_bytes() : 0) +
         (side > 1 ? sides_[1].row_bytes() : 0);
}

CacheView ExactLayer::view(const Node& node) const {
  const auto store = [&](std::size_t side, const ggml_tensor& tensor) {
    const void* const data = pool_.at(0) + halves_at(side);
    detail::StoreView view =
        store_view<F16, Order<0, 1, 2, 3>>(data, {1, pool_.size(), tensor.ne[2], tensor.ne[0]},
                                           {0, pool_.copy_bytes() / half_bytes, tensor.ne[0], 1});
    view.guard = nullptr;  // a copy is finite
    return view;
  };
  const detail::StoreView keys = store(0, *node.keys);
  return {keys,
          node.shares_keys() ? shared_with_keys(keys, node.values->ne[0]) : store(1, *node.values)};
}

bool ExactLayer::make_room(Index tokens) try {
  const std::size_t most =
      std::max<std::size_t>(most_tokens, tokens_.size()) + detail::to_size(tokens);
  rows_.reserve(most);
  tokens_.reserve(most);
  pool_.reserve(tokens);
  return true;
} catch (const CapacityError&) {
  return false;
}

bool ExactLayer::add(std::span<const Index> rising, std::span<const Index> as_written) {
  // The write of the other side has added these tokens already.
  if (std::ranges::equal(rows().last(detail::to_size(fresh_)), as_written)) return true;
  if (as_written.empty() || !make_room(std::ssize(as_written))) return false;

  const detail::Range all{rising.front(), rising.back() + 1};
  for (Index& row : rows_) {
    if (all.contains(row) && std::ranges::binary_search(rising, row)) row = no_row;
  }
  drop_excess();
  for (const Index row : as_written) {
    rows_.push_back(row);
    tokens_.push_back({pool_.take(), 0, clock_});
    std::memset(pool_.at(tokens_.back().copy) + flag_at(0), 0, sides_.size());
  }
  fresh_ = std::ssize(as_written);
  return true;
}

void ExactLayer::copy(Index token, std::size_t side, const float* numbers) {
  const CacheSide& own = sides_[side];
  std::byte* const to = pool_.at(copy_of(token));
  std::byte* const halves = to + halves_at(side);
  Host::current->cpu_traits(GGML_TYPE_F16)->from_float(numbers, halves, own.numbers);
  std::copy_n(own.row(rows_[detail::to_size(token)]), own.row_bytes(), to + bytes_at(side));
  const bool is_finite = detail::kernels().is_within({halves, Precision::f16, half_bytes},
                                                     own.numbers, detail::F16Traits::largest);
  to[flag_at(side)] = is_finite ? std::byte{1} : std::byte{0};
  if (side == 0) tokens_[detail::to_size(token)].hash = hash_of(rows_[detail::to_size(token)]);
}

bool ExactLayer::matches(Index token, Index row) const {
  const std::byte* const copy = pool_.at(copy_of(token));
  for (std::size_t side = 0; side < sides_.size() && sides_[side].data != nullptr; ++side) {
    const CacheSide& own = sides_[side];
    if (copy[flag_at(side)] == std::byte{0} ||
        std::memcmp(copy + bytes_at(side), own.row(row), detail::to_size(own.row_bytes())) != 0) {
      return false;
    }
  }
  return true;
}

bool ExactLayer::check(Index token) {
  Index& row = rows_[detail::to_size(token)];
  if (row != no_row && !matches(token, row)) row = no_row;
  return row != no_row;
}

void ExactLayer::prefetch(Index token) const {
  const auto ask = [](const std::byte* first, Index bytes) {
    for (Index at = 0; at < bytes; at += detail::cache_line) {
      detail::simd::prefetch<2>(detail::address_of(first) + at);
    }
  };
  ask(pool_.at(copy_of(token)), flag_at(sides_.size()));
  const Index row = rows_[detail::to_size(token)];
  for (const CacheSide& side : sides_) ask(side.row(row), side.row_bytes());
}

std::uint32_t ExactLayer::hash_of(Index row) const {
  std::uint64_t words[2] = {};
  if (std::cmp_less(sides_[0].row_bytes(), sizeof words)) return 0;
  std::memcpy(words, sides_[0].row(row), sizeof words);
  constexpr std::uint64_t odd = 0x9e3779b97f4a7c15;
  return static_cast<std::uint32_t>((std::rotl(words[0] * odd, 32) ^ words[1]) * odd >> 32);
}

std::vector<std::pair<Index, Index>> ExactLayer::find_matches(std::span<const Index> rows) const {
  // A hash table with linear probing, which has the first token of each hash.
  constexpr std::int32_t empty = -1;
  const auto earlier = static_cast<std::int32_t>(std::ssize(tokens_) - fresh_);
  std::vector<std::int32_t> table(std::bit_ceil(4 * detail::to_size(earlier)), empty);
  const auto entry_for = [&](std::uint32_t hash) -> std::int32_t& {
    for (std::size_t at = hash;; ++at) {
      std::int32_t& entry = table[at & (table.size() - 1)];
      if (entry == empty || tokens_[detail::to_size(entry)].hash == hash) return entry;
    }
  };
  for (std::int32_t token = earlier; token-- > 0;) {
    entry_for(tokens_[detail::to_size(token)].hash) = token;
  }

  std::vector<std::pair<Index, Index>> found;
  std::vector<bool> is_found(detail::to_size(earlier));
  for (const Index row : rows) {
    const std::int32_t token = entry_for(hash_of(row));
    if (token == empty || is_found[detail::to_size(token)] || !matches(token, row)) continue;
    is_found[detail::to_size(token)] = true;
    found.emplace_back(row, token);
  }
  return found;
}

void ExactLayer::recognize(std::span<const Index> rows, std::span<const Index> others) {
  std::vector<std::pair<Index, Index>> found = find_matches(rows);
  std::erase_if(found,
                [&](const auto& match) { return std::ranges::count(rows_, match.first) > 0; });

  // A token that is still in its row may be another chat's, so that one stays too.
  if (!make_room(std::ssize(found))) return;
  for (auto& [row, source] : found) {
    const std::int32_t copy = pool_.take();
    std::copy_n(pool_.at(copy_of(source)), pool_.copy_bytes(), pool_.at(copy));
    if (!check(source)) tokens_[detail::to_size(source)].last_seen = dropped;
    source = copy;
  }
  for (const auto& [row, copy] : found) {
    const auto is_later = [&, own = row](Index other) {
      return other > own && std::ranges::binary_search(others, other);
    };
    const auto place = std::find_if(rows_.begin(), rows_.end() - fresh_, is_later) - rows_.begin();
    rows_.insert(rows_.begin() + place, row);
    tokens_.insert(tokens_.begin() + place,
                   {static_cast<std::int32_t>(copy), hash_of(row), clock_});
  }
  remove_dropped();
}

void ExactLayer::settle(std::span<const SeenToken> seen) {
  ++clock_;
  for (const auto& [token, is_kept] : seen) {
    tokens_[detail::to_size(token)].last_seen = is_kept ? clock_ : dropped;
  }
  fresh_ = 0;
  remove_dropped();
  drop_excess();
}

void ExactLayer::remove_dropped() {
  const auto first = std::ranges::find(tokens_, dropped, &Token::last_seen);
  auto kept = detail::to_size(first - tokens_.begin());
  for (std::size_t i = kept; i < tokens_.size(); ++i) {
    if (tokens_[i].last_seen == dropped) {
      pool_.give_back(tokens_[i].copy);
    } else {
      rows_[kept] = rows_[i];
      tokens_[kept++] = tokens_[i];
    }
  }
  rows_.resize(kept);
  tokens_.resize(kept);
}

void ExactLayer::drop_excess() {
  // Among the tokens that were last seen together, the earliest go first.
  while (std::ssize(tokens_) > most_tokens) {
    Index excess = std::ssize(tokens_) - most_tokens;
    const std::int64_t oldest = std::ranges::min(tokens_, {}, &Token::last_seen).last_seen;
    for (Token& token : tokens_) {
      if (token.last_seen == oldest && excess-- > 0) token.last_seen = dropped;
    }
    remove_dropped();
  }
}

}  // namespace kvattn::ggml
