#include "tune/model.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <tuple>

namespace kvattn::bench {

bool Attention::operator==(const Attention& other) const {
  const auto tied = [](const Attention& one) {
    return std::tie(one.query_heads, one.shape.heads, one.shape.key_dim, one.shape.value_dim,
                    one.window, one.chunked, one.latent);
  };
  return tied(*this) == tied(other);
}

void Model::add(const LayerKind& more) {
  const auto kind = std::ranges::find(kinds, more.attention, &LayerKind::attention);
  if (kind == kinds.end()) return kinds.push_back(more);
  kind->layers += more.layers;
  kind->sharing_layers += more.sharing_layers;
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
