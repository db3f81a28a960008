// Writes and reads caches as llama.cpp does, in two layers, and knows which tokens should be exact.
#pragma once

#include <gtest/gtest.h>

#include <algorithm>
#include <map>

#include "flash_graph.hpp"

namespace kvattn::tests {

struct EngineSpec {
  ggml_type keys = GGML_TYPE_Q4_0;
  ggml_type values = GGML_TYPE_Q4_0;
  bool has_lists = false;  // or else the mask alone tells the chats apart
  bool is_latent = false;  // the values are the keys
  Index cells = 2048;
  Index heads = 2;
};

class SmallEngine {
 public:
  static constexpr Index dim = 32;
  static constexpr std::size_t layers = 2;

  struct Token {
    Index cell;
    bool is_exact;
  };
  struct Saved {
    std::vector<Token> tokens;
    std::array<std::string, 2 * layers> bytes;
    std::array<std::vector<float>, 2 * layers> drawn;
  };
  using Batch = std::map<int, Index>;  // how many tokens each chat gets

  explicit SmallEngine(const EngineSpec& spec) : spec_(spec), context_(make_context()) {
    ggml_backend_cpu_set_n_threads(backend.get(), 3);
    for (std::size_t i = 0; i < 2 * layers; ++i) {
      const ggml_type type = i % 2 == 0 ? spec.keys : spec.values;
      caches_[i] = ggml_new_tensor_2d(context_.get(), type, width(), spec.cells);
      std::memset(caches_[i]->data, 0xff, ggml_nbytes(caches_[i]));
      drawn_[i].resize(detail::to_size(width() * spec.cells));
    }
  }

  /// Adds tokens in the first free cells, and checks the last output of each chat and layer.
  void step(const Batch& batch) {
    std::vector<Index> cells;
    for (const auto& [chat, count] : batch) take_cells(chat, count, cells);
    const ggml_context_ptr step(make_context(std::ssize(cells)));
    ggml_cgraph* const graph = ggml_new_graph(step.get());
    ggml_tensor* const indices = holding(step.get(), GGML_TYPE_I64, cells, {std::ssize(cells)});
    const auto [mask, lists] = make_mask(step.get(), batch);
    const std::vector<float> queries = draw(width() * std::ssize(cells));
    ggml_tensor* const q =
        holding(step.get(), GGML_TYPE_F32, queries,
                {dim, spec_.heads, std::ssize(cells) / mask->ne[3], mask->ne[3]});
    std::vector<ggml_tensor*> outputs;
    for (std::size_t layer = 0; layer < layers; ++layer) {
      ggml_tensor* sides[2] = {};
      for (std::size_t side = 0; side < (spec_.is_latent ? 1 : 2); ++side) {
        ggml_build_forward_expand(graph, write(step.get(), 2 * layer + side, cells, indices));
        sides[side] = by_head(step.get(), ggml_reshape_3d(step.get(), caches_[2 * layer + side],
                                                          dim, spec_.heads, spec_.cells));
      }
      if (spec_.is_latent) sides[1] = sides[0];
      ggml_tensor* const by_heads = by_head(step.get(), q);
      outputs.push_back(
          lists == nullptr
              ? ggml_flash_attn_ext(step.get(), by_heads, sides[0], sides[1], mask, scale, 0, 0)
              : flash_attention_with_rows()(step.get(), by_heads, sides[0], sides[1], mask, lists,
                                            scale, 0, 0));
      ggml_build_forward_expand(graph, outputs.back());
    }
    ASSERT_EQ(ggml_backend_graph_compute(backend.get(), graph), GGML_STATUS_SUCCESS);

    Index last = -1;
    for (const auto& [chat, count] : batch) {
      last += count;
      for (std::size_t layer = 0; layer < layers; ++layer) {
        check(chats[chat], layer, &queries[detail::to_size(last * width())],
              static_cast<const float*>(outputs[layer]->data) + last * width());
      }
      forget_the_middle(chats[chat]);
    }
    for (std::size_t i = 0; i < 2 * layers; i += spec_.is_latent ? 2 : 1) check_bytes(i, cells);
  }

  /// Gives a token other keys, or other values, behind kvattn's back.
  void overwrite(Token& token, std::size_t side) {
    for (std::size_t i = spec_.is_latent ? 0 : side; i < 2 * layers; i += 2) {
      ggml_quantize_chunk(caches_[i]->type, draw(width()).data(), row(i, token.cell), 0, 1, width(),
                          nullptr);
    }
    token.is_exact = false;
  }

  /// Copies a chat's tokens to free cells, as restoring its state does.
  void restore(int chat, const Saved& saved) {
    std::vector<Index> cells;
    take_cells(chat, std::ssize(saved.tokens), cells);
    for (std::size_t t = 0; t < cells.size(); ++t) {
      chats[chat][t].is_exact = saved.tokens[t].is_exact;
      const Index from = saved.tokens[t].cell;
      for (std::size_t i = 0; i < 2 * layers; ++i) {
        std::memcpy(row(i, cells[t]), &saved.bytes[i][detail::to_size(from) * caches_[i]->nb[1]],
                    caches_[i]->nb[1]);
        std::copy_n(saved.drawn[i].begin() + from * width(), width(),
                    drawn_[i].begin() + cells[t] * width());
      }
    }
  }

  Saved save(int chat) {
    Saved saved{chats[chat], {}, drawn_};
    for (std::size_t i = 0; i < 2 * layers; ++i) {
      saved.bytes[i].assign(static_cast<char*>(caches_[i]->data), ggml_nbytes(caches_[i]));
    }
    return saved;
  }

  std::map<int, std::vector<Token>> chats;
  Index latest_tokens = 128;  // that a chat should keep
  ggml_backend_ptr backend{ggml_backend_cpu_init()};
  float size_of_values = 1;
  float mean_of_values = 0;
  double allowed_error = 1.5e-3;
  double last_error = 0;

 private:
  /// Small, so that every token has a share, and a wrong one shows.
  static constexpr float scale = 0.03F;

  /// With room for all caches in floats, and a mask for so many queries.
  ggml_context* make_context(Index queries = 0) const {
    const Index bytes = (1 << 20) + spec_.cells * (16 * width() + 2 * (queries + 64));
    return ggml_init({detail::to_size(bytes), nullptr, false});
  }
  static ggml_tensor* by_head(ggml_context* context, ggml_tensor* by_token) {
    return ggml_permute(context, by_token, 0, 2, 1, 3);
  }

  template <class T>
  static ggml_tensor* holding(ggml_context* context, ggml_type type, const std::vector<T>& numbers,
                              std::initializer_list<std::int64_t> lengths) {
    ggml_tensor* const tensor =
        ggml_new_tensor(context, type, static_cast<int>(lengths.size()), lengths.begin());
    std::memcpy(tensor->data, numbers.data(), ggml_nbytes(tensor));
    return tensor;
  }

  /// As the manual says: a chat keeps its first 16 copies and its latest ones.
  void forget_the_middle(std::vector<Token>& chat) const {
    const Index copies = std::ranges::count(chat, true, &Token::is_exact);
    Index number = 0;
    for (Token& token : chat) {
      if (token.is_exact && ++number > 16 && number <= copies - latest_tokens) {
        token.is_exact = false;
      }
    }
  }

  Index width() const { return dim * spec_.heads; }
  void* row(std::size_t i, Index cell) const {
    return static_cast<char*>(caches_[i]->data) + detail::to_size(cell) * caches_[i]->nb[1];
  }

  std::vector<float> draw(Index count, float size = 1) {
    std::vector<float> numbers(detail::to_size(count));
    std::uniform_real_distribution<float> distribution(-size, size);
    for (float& number : numbers) number = distribution(random_);
    return numbers;
  }

  void take_cells(int chat, Index count, std::vector<Index>& cells) {
    std::vector<bool> is_used(detail::to_size(spec_.cells));
    for (const auto& each : chats) {
      for (const Token& token : each.second) is_used[detail::to_size(token.cell)] = true;
    }
    for (Index cell = 0; count > 0; ++cell) {
      if (is_used.at(detail::to_size(cell))) continue;
      chats[chat].push_back({cell, size_of_values < 65504});
      cells.push_back(cell);
      --count;
    }
  }

  /// With lists, each chat of the batch must have as many tokens in it.
  std::pair<ggml_tensor*, ggml_tensor*> make_mask(ggml_context* context, const Batch& batch) {
    const Index sequences = spec_.has_lists ? std::ssize(batch) : 1;
    std::vector<Half> mask;
    std::vector<std::int32_t> lists;
    for (const auto& [chat, count] : batch) {
      const std::vector<Token>& tokens = chats[chat];
      for (const Token& token : tokens) lists.push_back(static_cast<std::int32_t>(token.cell));
      lists.resize(lists.size() + detail::to_size(spec_.cells) - tokens.size(), -1);
      for (Index end = std::ssize(tokens) - count + 1; end <= std::ssize(tokens); ++end) {
        const auto own = mask.insert(mask.end(), detail::to_size(spec_.cells), Half(-INFINITY));
        for (Index i = 0; i < end; ++i) {
          own[spec_.has_lists ? i : tokens[detail::to_size(i)].cell] = Half(0.0F);
        }
      }
    }
    Index rows = std::ssize(mask) / spec_.cells / sequences;
    if (!spec_.has_lists) {
      rows = detail::round_up(rows, 64);  // as older releases of ggml demand
      mask.resize(detail::to_size(rows * spec_.cells));
    }
    return {holding(context, GGML_TYPE_F16, mask, {spec_.cells, rows, 1, sequences}),
            spec_.has_lists ? holding(context, GGML_TYPE_I32, lists, {spec_.cells, sequences})
                            : nullptr};
  }

  ggml_tensor* write(ggml_context* context, std::size_t i, const std::vector<Index>& cells,
                     ggml_tensor* indices) {
    std::vector<float> numbers = draw(width() * std::ssize(cells), i % 2 == 0 ? 1 : size_of_values);
    for (float& number : numbers) number += i % 2 == 0 ? 0 : mean_of_values;
    auto from = numbers.begin();
    for (const Index cell : cells) {
      std::copy_n(std::exchange(from, from + width()), width(), drawn_[i].begin() + cell * width());
    }
    ggml_tensor* const rows =
        holding(context, GGML_TYPE_F32, numbers, {width(), std::ssize(cells)});
    return ggml_set_rows(context, caches_[i], rows, indices);
  }

  /// They must be those that ggml's own node writes.
  void check_bytes(std::size_t i, const std::vector<Index>& cells) const {
    const ggml_context_ptr context(make_context());
    ggml_tensor* const cache = ggml_dup_tensor(context.get(), caches_[i]);
    ggml_tensor* const all =
        holding(context.get(), GGML_TYPE_F32, drawn_[i], {width(), spec_.cells});
    const std::vector<std::int32_t> narrow(cells.begin(), cells.end());
    ggml_tensor* const rows = ggml_get_rows(
        context.get(), all, holding(context.get(), GGML_TYPE_I32, narrow, {std::ssize(cells)}));
    ggml_cgraph* const graph = ggml_new_graph(context.get());
    ggml_build_forward_expand(
        graph, ggml_set_rows(context.get(), cache, rows,
                             holding(context.get(), GGML_TYPE_I64, cells, {std::ssize(cells)})));
    ASSERT_EQ(ggml_graph_compute_with_ctx(context.get(), graph, 1), GGML_STATUS_SUCCESS);
    for (const Index cell : cells) {
      const char* const stock =
          static_cast<char*>(cache->data) + detail::to_size(cell) * cache->nb[1];
      ASSERT_EQ(std::memcmp(row(i, cell), stock, cache->nb[1]), 0) << "cell " << cell;
    }
  }

  std::vector<float> read(std::size_t i, const Token& token) const {
    if (spec_.is_latent) i -= i % 2;
    const auto first = drawn_[i].begin() + token.cell * width();
    std::vector<float> numbers(first, first + width());
    if (!token.is_exact) {
      ggml_get_type_traits(caches_[i]->type)->to_float(row(i, token.cell), numbers.data(), width());
    }
    return numbers;
  }

  /// Of a chat's last query, in the first head. One token of 150 that is read the wrong way adds an
  /// error of 0.005, or of 0.1 if it is another token.
  void check(const std::vector<Token>& chat, std::size_t layer, const float* query,
             const float* output) {
    std::vector<double> sums(dim);
    double total = 0;
    for (const Token& token : chat) {
      const double weight = std::exp(
          scale * std::inner_product(query, query + dim, read(2 * layer, token).begin(), 0.0));
      const std::vector<float> value = read(2 * layer + 1, token);
      for (std::size_t d = 0; d < sums.size(); ++d) sums[d] += weight * value[d];
      total += weight;
    }
    for (double& sum : sums) sum /= total;
    detail::RelativeError error;
    error.add(std::span(output, sums.size()), sums);
    last_error = error.value();
    EXPECT_LE(last_error, allowed_error)
        << "layer " << layer << ", with " << chat.size() << " tokens";
  }

  EngineSpec spec_;
  ggml_context_ptr context_;
  std::array<ggml_tensor*, 2 * layers> caches_ = {};  // the keys and the values of each layer
  std::array<std::vector<float>, 2 * layers>
      drawn_;               // each cell's numbers, before they were rounded
  std::mt19937 random_{7};  // NOLINT(cert-msc32-c,cert-msc51-cpp): the same inputs in each run
};

}  // namespace kvattn::tests
