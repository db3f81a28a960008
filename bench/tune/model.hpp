// A model as the tuner sees it: its layers that attend, sorted into kinds.
#pragma once

#include <kvattn/core/request.hpp>

#include <string>
#include <vector>

#include "common/sparsity.hpp"

namespace kvattn::bench {

constexpr Index most_layers = 10000;
/// The context that is tuned for, unless the user or the model's own limit says otherwise.
constexpr Index usual_context = 8192;

/// All that decides the size of a cache and the time of its attention, or of its indexer.
struct Attention {
  Index query_heads = 0;
  Shape shape;
  Index window = 0;             // the most tokens that a query sees; 0 for all
  bool chunked = false;         // the window starts anew at each multiple of its size
  bool latent = false;          // MLA: the values are the first dims of the keys
  bool keys_as_values = false;  // latent, though the model has no MLA
  Sparsity sparsity = {};

  bool is_indexer() const { return sparsity.is_indexer; }
  /// Whether it is a layer's attention to its own tokens, and not something that a layer has
  /// besides.
  bool is_main() const { return !is_indexer() && sparsity.pool == 1; }
  bool operator==(const Attention& other) const;
};

/// The layers that have the same attention. A layer's compressed keys and its indexer are kinds of
/// their own, as each has a cache and is timed apart.
struct LayerKind {
  Attention attention;
  Index layers = 1;                 // with a cache of their own
  Index sharing_layers = 0;         // more, which attend over the caches of those
  std::vector<Index> numbers = {};  // in the model, of those with a cache; empty if unknown

  Index attending_layers() const { return layers + sharing_layers; }
};

/// A layer that keeps something between steps: keys, a recurrent state, or both.
struct Layer {
  Index kind = -1;   // its place in `Model::kinds`, if it attends
  Index owner = -1;  // the layer whose keys it reads, if it has none of its own
  bool has_state = false;
  Index index = -1;  // the kind of the index keys that it stores, if any
};

struct Model {
  std::string name;
  Index context = usual_context;
  std::vector<LayerKind> kinds = {};    // in the order of their first layers
  bool layers_known = true;             // if not, one layer stands for all
  std::vector<std::string> notes = {};  // sentences on what the kinds leave out
  std::vector<Layer> layers = {};       // in order; empty if only the kinds' counts are known
  Index omitted_layers = 0;             // from `layers`, as they keep nothing or only cross-attend
  Index state_values = 0;               // in one layer's recurrent state; 0 if that is unknown

  /// Adds the layers to the kind that has their attention, or as a new kind. Returns its place.
  Index add(const LayerKind& more);
  bool has_indexers() const;
};

/// A C++ name that no other kind has, such as window_layers or full_layers_2.
std::string kind_name(const Model& model, std::size_t kind, const char* noun = "layers");

/// Such as "1 token" or "2 tokens".
std::string plural(Index count, const char* noun);

/// Such as "16 query / 8 KV heads of 256, window 1024".
std::string describe(const Attention& attention);

/// Such as "25 layers: 16 query / 8 KV heads of 256, window 1024".
std::string describe(const LayerKind& kind);

}  // namespace kvattn::bench
