#include "exact_tokens.hpp"

#include <kvattn/view/external.hpp>

#include <algorithm>
#include <cstring>
#include <numeric>

namespace kvattn::ggml {
namespace {

constexpr Index half_bytes = sizeof(Half);

/// One side of `CacheRows`, if its tensor has whole rows of its cache.
std::optional<CacheRows> rows_of(const ggml_tensor& tensor, const CacheType& type) {
  const ggml_tensor& whole = tensor.view_src == nullptr ? tensor : *tensor.view_src;
  const CacheSide side{static_cast<std::byte*>(whole.data), &type, tensor.ne[0] * tensor.ne[2]};
  const Index row = side.row_bytes();
  const auto stride = [&](int axis, Index if_alone) {
    return tensor.ne[axis] == 1 ? if_alone : static_cast<Index>(tensor.nb[axis]);
  };
  const Index offset = static_cast<std::byte*>(tensor.data) - side.data;
  if (side.data == nullptr || stride(1, row) != row || stride(2, row) * tensor.ne[2] != row ||
      offset % row != 0 || stride(3, 0) % row != 0) {
    return {};
  }
  return CacheRows{{side}, offset / row, stride(3, 0) / row};
}

}  // namespace

std::optional<CacheRows> CacheRows::of(const Node& node) {
  if (!node.key_type->is_coarse() && !node.value_type->is_coarse()) return {};
  std::optional<CacheRows> rows = rows_of(*node.keys, *node.key_type);
  if (!rows || node.shares_keys()) return rows;
  const std::optional<CacheRows> values = rows_of(*node.values, *node.value_type);
  if (!values || values->first != rows->first || values->stride != rows->stride) return {};
  rows->sides[1] = values->sides[0];
  return rows;
}

void CopyPool::reserve(Index count) {
  const Index lacking = count - std::ssize(free_);
  if (lacking <= 0) return;
  const Index old_size = size();
  const Index new_size = old_size + std::max(lacking, old_size / 4);
  free_.reserve(detail::to_size(new_size));
  detail::Memory larger(new_size * copy_bytes_, detail::Paging::small);
  std::copy_n(memory_.data(), memory_.bytes(), larger.data());
  memory_ = std::move(larger);
  // The new ones are taken last, and stay untouched until then.
  free_.insert(free_.begin(), detail::to_size(new_size - old_size), 0);
  std::iota(free_.rend() - (new_size - old_size), free_.rend(),
            static_cast<std::int32_t>(old_size));
}

std::int32_t CopyPool::take() {
  const std::int32_t copy = free_.back();
  free_.pop_back();
  return copy;
}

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

void ExactLayer::add(std::span<const Index> rising, std::span<const Index> as_written) {
  // The second side of the same tokens.
  if (std::ranges::equal(rows().last(detail::to_size(fresh_)), as_written)) return;

  const std::size_t most =
      std::max(detail::to_size(most_tokens), tokens_.size()) + as_written.size();
  rows_.reserve(most);
  tokens_.reserve(most);
  pool_.reserve(std::ssize(as_written));
  for (std::size_t i = 0; i < rows_.size(); ++i) {
    if (std::ranges::binary_search(rising, rows_[i])) tokens_[i].last_seen = -1;
  }
  drop_excess();
  for (const Index row : as_written) {
    rows_.push_back(row);
    tokens_.push_back({pool_.take(), clock_});
    std::memset(pool_.at(tokens_.back().copy) + flag_at(0), 0, sides_.size());
  }
  fresh_ = std::ssize(as_written);
}

void ExactLayer::copy(Index token, std::size_t side, const float* numbers) const {
  const CacheSide& own = sides_[side];
  std::byte* const to = pool_.at(copy_of(token));
  std::byte* const halves = to + halves_at(side);
  Host::current->cpu_traits(GGML_TYPE_F16)->from_float(numbers, halves, own.numbers);
  std::copy_n(own.row(rows_[detail::to_size(token)]), own.row_bytes(), to + bytes_at(side));
  const bool is_finite = detail::kernels().is_within({halves, Precision::f16, half_bytes},
                                                     own.numbers, detail::F16Traits::largest);
  to[flag_at(side)] = is_finite ? std::byte{1} : std::byte{0};
}

bool ExactLayer::check(Index token) {
  const std::byte* const copy = pool_.at(copy_of(token));
  for (std::size_t side = 0; side < sides_.size() && sides_[side].data != nullptr; ++side) {
    const CacheSide& own = sides_[side];
    if (copy[flag_at(side)] == std::byte{0} ||
        std::memcmp(copy + bytes_at(side), own.row(rows_[detail::to_size(token)]),
                    detail::to_size(own.row_bytes())) != 0) {
      tokens_[detail::to_size(token)].last_seen = -1;
      return false;
    }
  }
  return true;
}

void ExactLayer::drop_stale() {
  const std::size_t first_fresh = tokens_.size() - detail::to_size(fresh_);
  std::size_t kept = 0;
  for (std::size_t i = 0; i < tokens_.size(); ++i) {
    if (tokens_[i].last_seen < 0) {
      pool_.give_back(tokens_[i].copy);
      if (i >= first_fresh) --fresh_;
    } else {
      rows_[kept] = rows_[i];
      tokens_[kept++] = tokens_[i];
    }
  }
  rows_.resize(kept);
  tokens_.resize(kept);
}

void ExactLayer::settle(std::span<const Fate> fates) {
  ++clock_;
  for (std::size_t i = 0; i < fates.size(); ++i) {
    if (fates[i] != Fate::unseen) tokens_[i].last_seen = fates[i] == Fate::kept ? clock_ : -1;
  }
  drop_excess();
  fresh_ = 0;
}

void ExactLayer::drop_excess() {
  drop_stale();
  // Among the tokens that were last seen together, the earliest go first.
  while (std::ssize(tokens_) > most_tokens) {
    Index excess = std::ssize(tokens_) - most_tokens;
    const std::int64_t oldest = std::ranges::min(tokens_, {}, &Token::last_seen).last_seen;
    for (Token& token : tokens_) {
      if (token.last_seen == oldest && excess-- > 0) token.last_seen = -1;
    }
    drop_stale();
  }
}

void ExactTokens::start_graph() {
  // A server for other machines outlives its clients' caches, and is not told.
  constexpr std::int64_t idle_uses = 1 << 14;
  layers_.remove_if([&](const Used& used) { return used.last_use < uses_ - idle_uses; });
}

ExactLayer* ExactTokens::find(const CacheSides& sides) {
  for (Used& used : layers_) {
    if (used.layer.sides() != sides) continue;
    used.last_use = ++uses_;
    return &used.layer;
  }
  return nullptr;
}

ExactLayer& ExactTokens::find_or_add(const CacheSides& sides) {
  if (ExactLayer* const known = find(sides)) return *known;
  const Index bytes = ExactLayer::copy_bytes(sides);
  auto pool = std::ranges::find(pools_, bytes, &CopyPool::copy_bytes);
  if (pool == pools_.end()) pool = pools_.emplace(pool, bytes);
  Used& added = layers_.emplace_back(sides, *pool);
  added.last_use = ++uses_;
  return added.layer;
}

}  // namespace kvattn::ggml
