#include "tune/config/sharing.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <numeric>

#include "tune/config/sparse_style.hpp"

namespace kvattn::bench {
namespace {

using Numbers = std::vector<Index>;

/// A list or a string that says of each layer whether it has an indexer.
std::vector<bool> listed_indexers(const Field& field, Index layers) {
  std::vector<bool> own;
  const auto add = [&](const Field& source, bool is_full, bool is_shared) {
    if (!is_full && !is_shared) source.refuse("the tuner does not know that type of indexer");
    own.push_back(is_full);
  };
  if (field.value().is_string()) {
    for (const char letter : field.text()) add(field, letter == 'F', letter == 'S');
  } else {
    for (const Field& item : field.items()) {
      add(item, item.value() == "full", item.value() == "shared");
    }
  }
  if (std::ssize(own) < layers) field.refuse("it must have an entry for each layer");
  return own;
}

/// `indexed` are the layers that attend to a selection.
Numbers first_stages(const Fields& fields, const Numbers& indexed) {
  Numbers found;
  if (const Field list = fields.find({"index_layers"})) {
    for (const Field& item : list.items()) {
      if (std::ranges::count(indexed, found.emplace_back(item.count(0))) == 0) {
        item.refuse("that layer does not attend to a selection");
      }
    }
    return found;
  }
  for (const std::size_t place : {0U, 2U, 3U, 5U}) {
    if (place < indexed.size()) found.push_back(indexed[place]);
  }
  return found;
}

Numbers layers_with_indexers(const Fields& fields, Numbers indexed, Index layers) {
  if (sparse_style(fields) == SparseStyle::two_stages) return first_stages(fields, indexed);
  Field list = sparse_field(fields, "indexer_types");
  if (!list) list = sparse_field(fields, "index_topk_pattern");
  if (list) {
    const std::vector<bool> own = listed_indexers(list, layers);
    std::erase_if(indexed, [&](Index i) { return !own[detail::to_size(i)]; });
    return indexed;
  }
  const Index usual = fields.is_type({"hy_v4", "hy_v4_vl_text"}) ? 4 : 1;
  const Index every =
      std::max<Index>(1, sparse_field(fields, "index_topk_freq").count_or(usual, 0));
  const Index offset = sparse_field(fields, "index_skip_topk_offset").count_or(2, 0);
  std::erase_if(indexed, [&](Index i) { return std::max<Index>(i - offset + 1, 0) % every != 0; });
  return indexed;
}

Numbers key_sources(const Fields& fields, const Numbers& indexed, Index layers) {
  Numbers sources(detail::to_size(layers));
  std::iota(sources.begin(), sources.end(), 0);
  if (const Field list = sparse_field(fields, "kv_source_layers")) {
    const std::vector<Field> items = list.items();
    if (std::ssize(items) != layers) list.refuse("it must have an entry for each layer");
    for (std::size_t i = 0; i < items.size(); ++i) {
      const Index source = sources[i] = items[i].count(0, sources[i]);
      if (sources[detail::to_size(source)] != source) {
        items[i].refuse("that layer has no keys of its own");
      }
    }
  } else if (sparse_style(fields) == SparseStyle::two_stages) {
    constexpr std::size_t usual[] = {0, 0, 0, 3, 4, 5, 5, 5, 5, 0};
    if (indexed.size() > std::size(usual)) fields.require({"kv_source_layers"});
    for (std::size_t i = 0; i < indexed.size(); ++i) {
      sources[detail::to_size(indexed[i])] = indexed[usual[i]];
    }
  }
  return sources;
}

}  // namespace

std::vector<LayerSharing> read_sharing(const Fields& fields, const std::vector<LayerType>& types) {
  const Index layers = std::ssize(types);
  Numbers indexed;
  for (Index i = 0; i < layers; ++i) {
    const LayerType type = types[detail::to_size(i)];
    if (type == LayerType::indexed || type == LayerType::compressed_indexed) indexed.push_back(i);
  }
  std::vector<LayerSharing> sharing;
  for (const Index source : key_sources(fields, indexed, layers)) sharing.push_back({source});
  for (const Index layer : layers_with_indexers(fields, indexed, layers)) {
    sharing[detail::to_size(layer)].has_indexer = true;
  }
  if (!indexed.empty() && !sharing[detail::to_size(indexed.front())].has_indexer) {
    const Field cause = fields.find({"indexer_types", "index_topk_pattern", "index_layers"});
    (cause ? cause : fields.require({"index_topk_freq"}))
        .refuse(fmt::format("so layer {} has no indexer, and none before it", indexed.front()));
  }
  return sharing;
}

}  // namespace kvattn::bench
