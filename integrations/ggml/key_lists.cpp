#include "key_lists.hpp"

#include <algorithm>
#include <bit>
#include <stdexcept>

namespace kvattn::ggml {

void KeyLists::make(const Node& node, const Survey& survey, const ColumnChoice& choice) {
  requests_.clear();
  sequences_.clear();
  places_.clear();
  tokens_.clear();
  tokens_.reserve(std::bit_ceil(detail::to_size(node.columns())));  // as a chat grows into them
  cells_.clear();
  for (const QueryGroup& group : survey.groups()) {
    const std::span<const Columns> columns = survey.columns_of(requests_.size());
    plain_.resize(columns.size());
    masked_.resize(columns.size());
    for (std::size_t i = 0; i < columns.size(); ++i) {
      const Word marks = choice.marks.empty()
                             ? 0
                             : choice.marks[detail::to_size(group.sequence) * columns.size() + i];
      const Word chosen = choice.takes_marked ? marks : ~marks;
      plain_[i] = chosen & columns[i].plain;
      masked_[i] = chosen & columns[i].seen & ~columns[i].plain;
    }
    Places places{{std::ssize(tokens_)}, -1};
    add_tokens(node, group.sequence, plain_);
    const Index plain = std::ssize(tokens_) - places.tokens.first;
    add_tokens(node, group.sequence, masked_);
    places.tokens.end = std::ssize(tokens_);
    Request request{.sequence = std::ssize(requests_), .queries = group.queries};
    if (places.tokens.size() > plain) {
      request.bias = add_bias(node, group, masked_, places).starting_at(plain);
    }
    requests_.push_back(request);
    places_.push_back(places);
  }

  for (std::size_t i = 0; i < places_.size(); ++i) {
    const auto& [tokens, first_cell] = places_[i];
    sequences_.push_back({node.stream(survey.groups()[i].sequence),
                          {tokens_.data() + tokens.first, detail::to_size(tokens.size())}});
    if (first_cell >= 0) requests_[i].bias.array.data = cells_.data() + first_cell;
  }
}

void KeyLists::add_tokens(const Node& node, Index sequence, std::span<const Word> bits) {
  const std::int32_t* const list = node.row_list(sequence);
  const auto tokens = static_cast<std::uint32_t>(node.keys->ne[1]);
  std::uint32_t strays = 0;
  std::int32_t first = 0;
  for (Word word : bits) {
    std::int32_t own[word_bits];
    std::int32_t count = 0;
    const auto add = [&](std::int32_t token) {
      own[count++] = token;
      strays += static_cast<std::uint32_t>(token) < tokens ? 0 : 1;
    };
    // The first two loops are for the compiler to vectorize.
    if (word == ~Word{0} && list == nullptr) {
      for (std::int32_t i = 0; i < word_bits; ++i) add(first + i);
    } else if (word == ~Word{0}) {
      for (const std::int32_t token :
           std::span<const std::int32_t, word_bits>(list + first, word_bits)) {
        add(token);
      }
    } else {
      for (; word != 0; word &= word - 1) {
        const std::int32_t column = first + std::countr_zero(word);
        add(list == nullptr ? column : list[column]);
      }
    }
    if (count > 0) tokens_.insert(tokens_.end(), own, own + count);
    first += word_bits;
  }
  if (strays > 0) throw std::runtime_error("a query sees a row that the cache does not have");
}

Bias KeyLists::add_bias(const Node& node, const QueryGroup& group, std::span<const Word> bits,
                        Places& places) {
  ranges_.clear();
  Index count = 0;
  for (std::size_t i = 0; i < bits.size(); ++i) {
    for (Word word = bits[i]; word != 0; word &= word + (word & -word)) {
      const int bit = std::countr_zero(word);
      const Index first = static_cast<Index>(i) * word_bits + bit;
      const Index size = std::countr_one(word >> bit);
      if (ranges_.empty() || ranges_.back().end != first) ranges_.push_back({first, first});
      ranges_.back().end += size;
      count += size;
    }
  }
  if (ranges_.size() == 1) {
    return bias<Half>(node.mask_row(group.sequence, group.first) + ranges_[0].first, group.queries,
                      1, count, {.query = static_cast<Index>(node.mask->nb[1] / sizeof(Half))});
  }
  places.first_cell = std::ssize(cells_);
  cells_.resize(detail::to_size(places.first_cell + group.queries * count));
  std::uint16_t* to = cells_.data() + places.first_cell;
  for (Index query = group.first; query < group.first + group.queries; ++query) {
    const std::uint16_t* const row = node.mask_row(group.sequence, query);
    for (const detail::Range range : ranges_) {
      if (range.size() == 1) {
        *to++ = row[range.first];
      } else {
        to = std::copy(row + range.first, row + range.end, to);
      }
    }
  }
  return bias<Half>(cells_.data(), group.queries, 1, count);
}

}  // namespace kvattn::ggml
