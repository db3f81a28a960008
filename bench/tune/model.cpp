#include "tune/model.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <span>
#include <tuple>

namespace kvattn::bench {
namespace {

const char* kind_word(const LayerKind& kind) {
  if (kind.attention.is_indexer()) return "index";
  if (kind.attention.sparsity.pool > 1) return "compressed";
  if (kind.attention.sparsity.top > 0) return "sparse";
  if (kind.attention.window > 0) return kind.attention.chunked ? "chunked" : "window";
  return kind.attention.latent ? "mla" : "full";
}

/// Such as "top 16 blocks of 128 for each KV head".
std::string describe_choice(const Sparsity& sparsity) {
  std::string text = fmt::format("top {}", sparsity.top);
  if (sparsity.block > 1) text += fmt::format(" blocks of {}", sparsity.block);
  if (sparsity.lists > 1) text += sparsity.is_indexer ? " for each head" : " for each KV head";
  if (sparsity.keep_first > 0) text += fmt::format(", with the first {}", sparsity.keep_first);
  if (sparsity.keep_last > 0) {
    text += fmt::format("{} the last {}", sparsity.keep_first > 0 ? " and" : ", with",
                        sparsity.keep_last);
  }
  if (sparsity.unfinished) text += " and the unfinished one";
  if (sparsity.offered > 0) {
    text += fmt::format(", among {} blocks of {}", sparsity.offered, sparsity.offered_block);
  }
  return text;
}

std::string describe_indexer(const Attention& indexer) {
  const Index pool = indexer.sparsity.pool;
  return fmt::format("{} of {}{}, {}", plural(indexer.query_heads, "index head"),
                     indexer.shape.key_dim,
                     pool > 1 ? fmt::format(", a key for each {} tokens", pool) : "",
                     describe_choice(indexer.sparsity));
}

}  // namespace

bool Attention::operator==(const Attention& other) const {
  const auto tied = [](const Attention& one) {
    return std::tie(one.query_heads, one.shape.heads, one.shape.key_dim, one.shape.value_dim,
                    one.window, one.chunked, one.latent, one.keys_as_values, one.sparsity);
  };
  return tied(*this) == tied(other);
}

Index Model::add(const LayerKind& more) {
  const auto kind = std::ranges::find(kinds, more.attention, &LayerKind::attention);
  if (kind == kinds.end()) {
    kinds.push_back(more);
    return std::ssize(kinds) - 1;
  }
  kind->layers += more.layers;
  kind->sharing_layers += more.sharing_layers;
  kind->numbers.insert(kind->numbers.end(), more.numbers.begin(), more.numbers.end());
  return kind - kinds.begin();
}

bool Model::has_indexers() const {
  return std::ranges::any_of(kinds, &Attention::is_indexer, &LayerKind::attention);
}

std::string kind_name(const Model& model, std::size_t kind, const char* noun) {
  const std::string word = kind_word(model.kinds[kind]);
  const auto earlier = std::ranges::count(std::span(model.kinds).first(kind), word, kind_word);
  return word + "_" + noun + (earlier == 0 ? "" : fmt::format("_{}", earlier + 1));
}

std::string plural(Index count, const char* noun) {
  return fmt::format("{} {}{}", count, noun, count == 1 ? "" : "s");
}

std::string describe(const Attention& attention) {
  if (attention.is_indexer()) return describe_indexer(attention);
  const Shape& shape = attention.shape;
  std::string text = fmt::format("{} query / {} KV heads of {}", attention.query_heads, shape.heads,
                                 shape.key_dim);
  if (shape.value_dim != shape.key_dim) text += fmt::format(" (values {})", shape.value_dim);
  if (attention.latent) text += attention.keys_as_values ? ", keys as values" : ", MLA";
  if (attention.window > 0) {
    text += fmt::format(", {} {}", attention.chunked ? "chunks of" : "window", attention.window);
  }
  const Sparsity& sparsity = attention.sparsity;
  if (sparsity.pool > 1) text += fmt::format(", compressed {} to 1", sparsity.pool);
  if (sparsity.top > 0) text += ", " + describe_choice(sparsity);
  return text;
}

std::string describe(const LayerKind& kind) {
  const Attention& attention = kind.attention;
  std::string text = plural(kind.layers, attention.is_indexer() ? "indexer" : "layer");
  if (!attention.is_main() && !attention.is_indexer()) text += " also";
  text += ": " + describe(attention);
  if (kind.sharing_layers > 0) text += fmt::format(", shared with {} more", kind.sharing_layers);
  return text;
}

}  // namespace kvattn::bench
