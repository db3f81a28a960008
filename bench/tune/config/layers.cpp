#include "tune/config/layers.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <map>
#include <set>

#include "tune/config/indexers.hpp"
#include "tune/config/layer_attention.hpp"
#include "tune/config/sharing.hpp"
#include "tune/config/sparse_style.hpp"
#include "tune/config/state_size.hpp"

namespace kvattn::bench {
namespace {

class LayerSorter {
 public:
  LayerSorter(Model& model, const Fields& fields, const LayerTypes& types)
      : model_(model),
        fields_(fields),
        count_(std::ssize(types)),
        sharing_(read_sharing(fields, types)),
        shared_(fields.find({"num_kv_shared_layers"})),
        first_sharing_(count_ - (shared_ ? shared_.count(0, count_) : 0)) {
    if (first_sharing_ < count_ && sparse_style(fields) != SparseStyle::none) {
      shared_.refuse("the tuner does not know what sparse layers share by that");
    }
  }

  void add(Index number, LayerType type) {
    if (type == LayerType::none || type == LayerType::cross) return;
    model_.layers.emplace_back().has_state = type == LayerType::recurrent ||
                                             type == LayerType::hybrid ||
                                             type == LayerType::hybrid_sliding;
    if (type == LayerType::recurrent) return;
    const Fields own = fields_.of_layer(number, count_);
    Attention attention = layer_attention(own, type);
    if (type == LayerType::indexed) {
      const Attention indexer = read_indexer(own, attention);
      attention.sparsity = chosen_by(indexer);
      add_attention(number, attention);
      return add_indexers(number, indexer);
    }
    add_attention(number, attention);
    if (type == LayerType::compressed || type == LayerType::compressed_indexed) {
      add_compressed(own, attention, type);
    }
  }

  /// The layers that attend to a selection and make none.
  Index borrowers() const { return borrowers_; }

 private:
  Index add_kind(const Attention& attention, Index number, bool stores = true) {
    return model_.add(stores ? LayerKind{attention, 1, 0, {number}} : LayerKind{attention, 0, 1});
  }

  void add_attention(Index number, const Attention& attention) {
    const Index source = sharing_[detail::to_size(number)].source;
    const bool stores = number < first_sharing_ && source == number;
    Layer& layer = model_.layers.back();
    layer.kind = add_kind(attention, number, stores);
    if (stores) {
      last_owners_[layer.kind] = places_[number] = std::ssize(model_.layers) - 1;
    } else if (source == number) {
      if (!last_owners_.contains(layer.kind)) {
        shared_.refuse("some of those layers have no earlier one of their kind to share with");
      }
      layer.owner = last_owners_[layer.kind];
    } else {
      if (!places_.contains(source) ||
          model_.layers[detail::to_size(places_[source])].kind != layer.kind) {
        fields_.require({"kv_source_layers"})
            .refuse(fmt::format("but layers {} and {} have different keys", source, number));
      }
      layer.owner = places_[source];
    }
  }

  void add_indexers(Index number, const Attention& indexer) {
    const LayerSharing& sharing = sharing_[detail::to_size(number)];
    Layer& layer = model_.layers.back();
    if (indexer.sparsity.offered > 0) {  // both stages' keys come from attention's
      if (sharing.has_indexer) {
        add_kind(first_stage(indexer), number, pooled_.insert(sharing.source).second);
      }
      const Index kind = add_kind(indexer, number, layer.owner < 0);
      if (layer.owner < 0) layer.index = kind;
    } else if (sharing.has_indexer) {
      layer.index = add_kind(indexer, number);
    } else {
      ++borrowers_;
    }
  }

  void add_compressed(const Fields& own, Attention attention, LayerType type) {
    attention.window = 0;
    attention.sparsity.pool = compression(own, type);
    if (type == LayerType::compressed) {
      add_kind(attention, own.layer());
      return;
    }
    const Attention indexer = read_indexer(own, attention);
    attention.sparsity = chosen_by(indexer, attention.sparsity.pool);
    add_kind(attention, own.layer());
    model_.layers.back().index = add_kind(indexer, own.layer());
  }

  Model& model_;
  const Fields& fields_;
  Index count_;
  std::vector<LayerSharing> sharing_;
  Field shared_;
  Index first_sharing_;
  std::map<Index, Index> places_;       // in `Model::layers`, by number, of those with keys
  std::map<Index, Index> last_owners_;  // the last of those places, by kind
  std::set<Index> pooled_;              // the layers whose keys a first stage has pooled
  Index borrowers_ = 0;
};

}  // namespace

void add_layers(Model& model, const Fields& fields, const LayerTypes& types) {
  const Index layers = std::ssize(types);
  LayerSorter sorter(model, fields, types);
  for (Index i = 0; i < layers; ++i) sorter.add(i, types[detail::to_size(i)]);
  model.omitted_layers = layers - std::ssize(model.layers);
  model.state_values = recurrent_state_values(fields);
  if (model.kinds.empty()) throw ArgumentError("none of its layers attends, so it has no KV cache");
  const Index without =
      std::ranges::count(types, LayerType::none) + std::ranges::count(types, LayerType::recurrent);
  if (without > 0) {
    model.notes.push_back(
        fmt::format("No attention, and so no KV cache, in {} of the {} layers.", without, layers));
  }
  if (sorter.borrowers() > 0) {
    model.notes.push_back(
        fmt::format("No indexer in {} of the {} layers, which use an earlier layer's selection.",
                    sorter.borrowers(), layers));
  }
  if (const Field list = fields.find({"ple_layer_ids"}); list && !list.value().empty()) {
    model.notes.emplace_back("The state of the n-gram embeddings in ple_layer_ids is left out.");
  }
  if (sparse_style(fields) == SparseStyle::two_stages) {
    model.notes.emplace_back(
        "The index keys are a copy of the first KV head's keys, and the means of their pools.");
  }
}

}  // namespace kvattn::bench
