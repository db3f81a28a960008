#include "partition.hpp"

#include <algorithm>
#include <memory>

#include "team.hpp"

namespace kvattn::ggml {

void Partition::survey(const Node& node) {
  basis_.reset();
  survey_.read(node);
}

void Partition::part(const Node& node) {
  constexpr Basis none{-1, 0, 0};
  if (basis_ == none) return;
  basis_.reset();
  coded_.make(node, survey_);
  seen_.clear();
  basis_ = none;
}

void Partition::part(const Node& node, const CacheRows& cache, const ExactLayer& layer) {
  const Basis basis{cache.first, cache.stride, layer.fresh()};
  if (basis_ != basis || !std::ranges::equal(rows_, layer.rows())) {
    basis_.reset();
    make(node, cache, layer);
    basis_ = basis;
  }
  std::ranges::transform(listed_, exact_.tokens().begin(),
                         [&](Index token) { return layer.copy_of(token); });
}

void Partition::make(const Node& node, const CacheRows& cache, const ExactLayer& layer) {
  rows_.assign(layer.rows().begin(), layer.rows().end());
  const auto first_row = [&](Index stream) { return cache.first + stream * cache.stride; };
  const Index end = std::max(first_row(node.keys->ne[3] - 1) + node.keys->ne[1],
                             rows_.empty() ? 0 : std::ranges::max(rows_) + 1);
  if (std::ssize(token_of_row_) < end) token_of_row_.resize(to_size(end), -1);
  for (std::size_t i = 0; i < rows_.size(); ++i) {
    token_of_row_[to_size(rows_[i])] = static_cast<std::int32_t>(i);
  }
  const auto clear = [](Partition* self) {
    for (const Index row : self->rows_) self->token_of_row_[to_size(row)] = -1;
  };
  const std::unique_ptr<Partition, decltype(clear)> clearer(this);

  marks_.assign(to_size(node.sequences()) * survey_.columns_of(0).size(), 0);
  fates_.assign(rows_.size(), Fate::unseen);
  for (Index sequence = 0; sequence < node.sequences(); ++sequence) {
    find_columns(node, sequence, first_row(node.stream(sequence)));
    judge(node, sequence, layer.fresh());
  }
  coded_.make(node, survey_, {marks_, false});
  exact_.make(node, survey_, {marks_, true});

  listed_.clear();
  for (const detail::ListedSequence& sequence : exact_.sequences()) {
    for (const std::int32_t token : sequence.tokens) {
      listed_.push_back(token_of_row_[to_size(first_row(sequence.slot) + token)]);
      Fate& fate = fates_[to_size(listed_.back())];
      if (fate == Fate::unseen) fate = Fate::outdated;
    }
  }
  exact_.move_to_first_slot();
  seen_.clear();
  for (std::size_t token = 0; token < fates_.size(); ++token) {
    if (fates_[token] != Fate::unseen) seen_.push_back(static_cast<Index>(token));
  }
}

void Partition::find_columns(const Node& node, Index sequence, Index first_row) {
  columns_.assign(rows_.size(), -1);
  Word* const marks = &marks_[to_size(sequence) * survey_.columns_of(0).size()];
  const auto mark = [&](Index column, std::size_t token) {
    marks[column / word_bits] |= Word{1} << column % word_bits;
    columns_[token] = column;
  };
  const Range tokens{0, node.keys->ne[1]};
  const std::int32_t* const list = node.row_list(sequence);
  if (list == nullptr) {
    for (std::size_t token = 0; token < rows_.size(); ++token) {
      if (tokens.contains(rows_[token] - first_row)) mark(rows_[token] - first_row, token);
    }
    return;
  }
  for (Index column = 0, columns = node.columns(); column < columns; ++column) {
    if (!tokens.contains(list[column])) continue;
    const std::int32_t token = token_of_row_[to_size(first_row + list[column])];
    if (token >= 0) mark(column, to_size(token));
  }
}

bool Partition::sees(const Node& node, Index sequence, Index query, Index token) const {
  const Index column = columns_[to_size(token)];
  return column >= 0 &&
         (node.mask == nullptr || node.mask_row(sequence, query)[column] != hidden_half);
}

// A chat's last query says which tokens to keep. One of ggml's sequences may hold several chats, so
// a query counts as a last one unless the next sees its token.
void Partition::judge(const Node& node, Index sequence, Index fresh) {
  const Index queries = node.queries->ne[1];
  const Index tokens = std::ssize(rows_);
  const bool has_own_tokens = fresh == node.sequences() * queries;
  for (Index query = 0; query < queries; ++query) {
    const Index own = tokens - fresh + sequence * queries + query;
    if (has_own_tokens && query + 1 < queries && sees(node, sequence, query + 1, own)) continue;
    const auto keep = [&](Index wanted, Index token, Index step) {
      for (; wanted > 0 && token >= 0 && token < tokens; token += step) {
        if (!sees(node, sequence, query, token)) continue;
        fates_[to_size(token)] = Fate::kept;
        --wanted;
      }
    };
    keep(ExactLayer::first_tokens, 0, 1);
    keep(ExactLayer::latest_tokens, tokens - 1, -1);
  }
}

}  // namespace kvattn::ggml
