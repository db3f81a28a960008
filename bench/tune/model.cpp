#include "tune/model.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <span>
#include <tuple>

namespace kvattn::bench {
namespace {

const char* kind_word(const LayerKind& kind) {
  if (kind.attention.window > 0) return kind.attention.chunked ? "chunked" : "window";
  return kind.attention.latent ? "mla" : "full";
}

}  // namespace

bool Attention::operator==(const Attention& other) const {
  const auto tied = [](const Attention& one) {
    return std::tie(one.query_heads, one.shape.heads, one.shape.key_dim, one.shape.value_dim,
                    one.window, one.chunked, one.latent);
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
  return kind - kinds.begin();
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
  const Shape& shape = attention.shape;
  std::string text = fmt::format("{} query / {} KV heads of {}", attention.query_heads, shape.heads,
                                 shape.key_dim);
  if (shape.value_dim != shape.key_dim) text += fmt::format(" (values {})", shape.value_dim);
  if (attention.latent) text += ", MLA";
  if (attention.window > 0) {
    text += fmt::format(", {} {}", attention.chunked ? "chunks of" : "window", attention.window);
  }
  return text;
}

std::string describe(const LayerKind& kind) {
  std::string text = plural(kind.layers, "layer") + ": " + describe(kind.attention);
  if (kind.sharing_layers > 0) text += fmt::format(", shared with {} more", kind.sharing_layers);
  return text;
}

}  // namespace kvattn::bench
