#include "partition.hpp"

#include <algorithm>
#include <memory>

namespace kvattn::ggml {

void Partition::survey(const Node& node) {
  basis_.reset();
  survey_.read(node);
}

void Partition::split(const Node& node) {
  constexpr Basis none{-1, 0, 0};  // no cache starts at that row
  if (basis_ == none) return;
  basis_.reset();
  coded_.make(node, survey_);
  seen_.clear();
  lacks_copies_ = false;
  basis_ = none;
}

void Partition::split(const Node& node, const CacheRows& cache, const ExactLayer& layer) {
  const Basis basis{cache.first, cache.stride, layer.fresh()};
  if (basis_ != basis || !std::ranges::equal(rows_, layer.rows())) {
    basis_.reset();
    make(node, cache, layer);
    basis_ = basis;
  }
  std::ranges::transform(listed_, exact_.tokens().begin(),
                         [&](Index token) { return layer.copy_of(token); });
}

void Partition::recognize(const Node& node, const CacheRows& cache, ExactLayer& layer) {
  split(node, cache, layer);
  std::vector<Index> rows;
  std::vector<Index> others;
  auto token = listed_.begin();
  Index chats = 0;
  for (std::size_t request = 0;
       request < coded_.sequences().size() && chats < ExactLayer::most_chats; ++request) {
    others.clear();
    for (std::size_t left = exact_.sequences()[request].tokens.size(); left > 0; --left, ++token) {
      if (*token < std::ssize(rows_) - layer.fresh()) others.push_back(rows_[to_size(*token)]);
    }
    const detail::ListedSequence& coded = coded_.sequences()[request];
    if (coded.tokens.empty() || std::ssize(others) >= ExactLayer::chat_tokens) continue;
    rows.assign(coded.tokens.begin(), coded.tokens.end());
    for (Index& row : rows) row += cache.first_of(coded.slot);
    std::ranges::sort(others);
    layer.recognize(rows, others);
    ++chats;
  }
}

void Partition::make(const Node& node, const CacheRows& cache, const ExactLayer& layer) {
  rows_.assign(layer.rows().begin(), layer.rows().end());
  const Index end = cache.first_of(node.keys->ne[3] - 1) + node.keys->ne[1];
  if (std::ssize(token_of_row_) < end) token_of_row_.resize(to_size(end), -1);
  const auto enter = [&](bool is_entered) {
    for (std::size_t i = 0; i < rows_.size(); ++i) {
      if (!Range{0, end}.contains(rows_[i])) continue;
      token_of_row_[to_size(rows_[i])] = is_entered ? static_cast<std::int32_t>(i) : -1;
    }
  };
  // Clears the entries again, even if the rest throws. Clearing all rows would cost more.
  const auto leave = [&](Partition*) { enter(false); };
  const std::unique_ptr<Partition, decltype(leave)> leaver(this, leave);
  enter(true);

  const Index queries = node.queries->ne[1];
  const bool has_own_tokens = layer.fresh() == node.sequences() * queries;
  marks_.assign(to_size(node.sequences()) * survey_.columns_of(0).size(), 0);
  fates_.assign(rows_.size(), Fate::unseen);
  for (Index sequence = 0; sequence < node.sequences(); ++sequence) {
    find_columns(node, sequence, cache.first_of(node.stream(sequence)));
    const Index first_own = std::ssize(rows_) - layer.fresh() + sequence * queries;
    if (has_own_tokens) keep_for_chats(node, sequence, first_own);
  }
  coded_.make(node, survey_, {marks_, false});
  exact_.make(node, survey_, {marks_, true});
  list_copies(cache, layer.fresh());
  seen_.clear();
  for (Index token = 0; const Fate fate : fates_) {
    if (fate != Fate::unseen) seen_.push_back({token, fate == Fate::kept || !has_own_tokens});
    ++token;
  }
}

void Partition::list_copies(const CacheRows& cache, Index fresh) {
  listed_.clear();
  lacks_copies_ = false;
  for (std::size_t request = 0; const detail::ListedSequence& sequence : exact_.sequences()) {
    Index earlier = 0;
    for (const std::int32_t token : sequence.tokens) {
      listed_.push_back(token_of_row_[to_size(cache.first_of(sequence.slot) + token)]);
      earlier += listed_.back() < std::ssize(rows_) - fresh ? 1 : 0;
      Fate& fate = fates_[to_size(listed_.back())];
      if (fate == Fate::unseen) fate = Fate::outdated;
    }
    // Its first tokens may be those of a system prompt, which another chat has left in their rows.
    const bool has_others = !coded_.sequences()[request].tokens.empty();
    if (fresh > 0 && has_others && earlier <= ExactLayer::first_tokens) lacks_copies_ = true;
    ++request;
  }
  exact_.move_to_first_slot();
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
void Partition::keep_for_chats(const Node& node, Index sequence, Index first_own) {
  const Index queries = node.queries->ne[1];
  last_queries_.clear();
  for (Index query = 0; query < queries; ++query) {
    if (query + 1 == queries || !sees(node, sequence, query + 1, first_own + query)) {
      last_queries_.push_back(query);
    }
  }
  const Index share = ExactLayer::most_tokens / node.sequences() / std::ssize(last_queries_);
  const Index latest = std::clamp(share - ExactLayer::first_tokens, ExactLayer::first_tokens,
                                  ExactLayer::latest_tokens);
  present_.clear();
  for (Index token = 0; token < std::ssize(columns_); ++token) {
    if (columns_[to_size(token)] >= 0) present_.push_back(token);
  }
  for (const Index query : last_queries_) {
    const auto keep = [&](Index wanted, auto token, auto end) {
      for (; wanted > 0 && token != end; ++token) {
        if (!sees(node, sequence, query, *token)) continue;
        fates_[to_size(*token)] = Fate::kept;
        --wanted;
      }
    };
    keep(ExactLayer::first_tokens, present_.begin(), present_.end());
    keep(latest, present_.rbegin(), present_.rend());
  }
}

}  // namespace kvattn::ggml
