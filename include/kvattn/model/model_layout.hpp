// Sorts a model's layers into kinds, and lays out the pieces of memory that those share.
//
// Layers of one *kind* have the same window and precisions, and so one page table. A *piece* has
// the same page of all layers of a kind, or one sequence's exact tokens in them, or all its states.
// A layer's index keys are laid out as one more layer, after all of the caller's.
#pragma once

#include <kvattn/model/layer_spec.hpp>

#include <numeric>
#include <vector>

namespace kvattn::detail::inline KVATTN_ABI {

struct LayerKind {
  Retention retention;
  CacheView formats;  // of its first layer, without memory
  Index pool = 1;     // the tokens that a key stands for
  Buffer<Index> layers = {};
  Index page_bytes = 0;
  Index tail_bytes = 0;  // all exact tokens; 0 if its formats have none

  Index page_tokens() const { return model_page_size * pool; }
  bool has_tails() const { return tail_bytes > 0; }
  bool has_lag() const { return formats.keys.info->exact.lag + formats.values.info->exact.lag > 0; }

  /// What a sequence keeps between steps, if it must also be able to go back to `shortest`.
  Extent at_rest(const Extent& extent, Index shortest = largest_size) const {
    const Extent longest{lesser(extent.length, shortest + retention.slack), extent.freed};
    const Expiry expiry{retention, model_page_size};
    return {extent.length, expiry.at_rest(longest, model_page_size, Keeping::promised).freed};
  }
};

struct LayerPlace : LayerSpec {
  Index kind = -1;
  Index offset = 0;  // in a page, or among the states
  Index tail_offset = 0;
  /// What a long step keeps of each new token in f16, for the layers that read this one.
  Index kept_bytes = 0;
  Index indexed = -1;      // the layer whose index keys it has
  Index index_layer = -1;  // the layer that has its own
};

class ModelLayout {
 public:
  /// Throws ArgumentError.
  explicit ModelLayout(List<LayerSpec> specs) : given_layers_(std::ssize(specs)) {
    check_range("the number of layers", std::ssize(specs), 1);
    layers_.reserve(specs.size());
    for (const LayerSpec& spec : specs) {
      LayerPlace& layer = layers_.emplace_back(LayerPlace{spec});
      if (spec.page) {
        add_keys(layer);
      } else if (spec.state_bytes > 0) {
        layer.offset = take(state_bytes_, spec.state_bytes);
      } else {
        add_reader(spec.owner);
      }
    }
    for (Index number = 0; const LayerSpec& spec : specs) {
      if (spec.index) add_index(number, spec);
      ++number;
    }
  }

  std::span<const LayerKind> kinds() const { return kinds_; }
  const LayerKind& kind(Index number) const { return kinds_[to_size(number)]; }
  Index count_kinds() const { return std::ssize(kinds_); }
  Index layers() const { return std::ssize(layers_); }

  /// Without those for index keys.
  Index given_layers() const { return given_layers_; }
  const LayerPlace& layer(Index number) const { return layers_[to_size(number)]; }

  /// For a number that the caller gave.
  const LayerPlace& given_layer(Index number) const {
    check_range("layer", number, 0, given_layers_ - 1);
    return layer(number);
  }

  /// The layer that has the index keys of one that the caller named.
  Index index_layer(Index number) const {
    const Index own = given_layer(number).index_layer;
    if (own < 0) fail({"layer ", number, " has no index keys; give it some with with_index"});
    return own;
  }

  /// The least number of tokens that finishes the pools of all index keys.
  Index pool() const { return pool_; }

  /// Throws if tokens cannot move, as the keys of their pools would no longer be theirs.
  void check_movable(Index sequence) const {
    if (pool_ == 1) return;
    fail({"cannot move tokens of sequence ", sequence,
          ", as its pooled index keys would not follow"});
  }

  Index state_bytes() const { return state_bytes_; }
  bool has_states() const { return state_bytes_ > 0; }
  /// The sum of all layers' `kept_bytes`.
  Index kept_bytes() const { return kept_bytes_; }

  /// If not, a sequence can go on from the end of any of its pages.
  bool needs_checkpoints() const {
    for (const LayerKind& each : kinds_) {
      if (each.retention.window > 0 || each.has_lag()) return true;
    }
    return has_states();
  }

  /// The bytes of a token's f16 copy, on a side that has exact tokens.
  static Index exact_token_bytes(const StoreView& store) {
    return store.has_exact_tokens() ? store.heads * store.dim() * Index{sizeof(Half)} : 0;
  }

 private:
  /// Adds some bytes to a piece, and returns where they start.
  static Index take(Index& piece, Index bytes) {
    check_range("the bytes of a page or of the states", piece + bytes, 0);
    return std::exchange(piece, piece + round_up(bytes, cache_line));
  }

  void add_keys(LayerPlace& layer, Index pool = 1) {
    const PlacedLayer& page = *layer.page;
    const Retention& own = layer.retention;
    const auto is_alike = [&](const LayerKind& other) {
      const Retention& theirs = other.retention;
      return theirs.window == own.window && theirs.keep_first == own.keep_first &&
             theirs.slack == own.slack && other.pool == pool &&
             other.formats.keys.info == page.keys.blank().info &&
             other.formats.values.info == page.values.blank().info;
    };
    layer.kind = std::find_if(kinds_.begin(), kinds_.end(), is_alike) - kinds_.begin();
    if (layer.kind == count_kinds()) {
      kinds_.push_back({own, {page.keys.blank(), page.values.blank()}, pool});
    }
    LayerKind& found = kinds_[to_size(layer.kind)];
    found.layers.reserve(found.layers.size() + 1);
    found.layers.add(layers() - 1);
    layer.offset = take(found.page_bytes, page.bytes(0));
    layer.tail_offset = take(found.tail_bytes, page.exact_keys + page.exact_values);
  }

  /// Pooled keys outlive their layer's window, as they are for what lies beyond it.
  void add_index(Index number, const LayerSpec& spec) {
    if (!spec.page) fail({"layer ", number, " has index keys; only one from layer_spec can"});
    const auto& [page, pool] = *spec.index;
    layers_[to_size(number)].index_layer = layers();
    const Retention kept = pool == 1 ? spec.retention : Retention{.slack = spec.retention.slack};
    LayerPlace& layer = layers_.emplace_back(LayerPlace{{page, kept}});
    layer.indexed = number;
    add_keys(layer, pool);
    pool_ = std::lcm(pool_, pool);
    check_range("the least common multiple of the pools", pool_, 1, INT32_MAX);
  }

  void add_reader(Index number) {
    const Index own = layers() - 1;
    if (number < 0) fail({"layer ", own, " is empty; make it with layer_spec"});
    if (number >= own || !layers_[to_size(number)].page) {
      fail({"layer ", own, " reads layer ", number, "; that must be an earlier one with keys"});
    }
    LayerPlace& owner = layers_[to_size(number)];
    const Index bytes =
        exact_token_bytes(owner.page->keys.blank()) + exact_token_bytes(owner.page->values.blank());
    kept_bytes_ += bytes - std::exchange(owner.kept_bytes, bytes);
  }

  Index given_layers_;
  Index pool_ = 1;
  std::vector<LayerPlace> layers_;
  std::vector<LayerKind> kinds_;
  Index state_bytes_ = 0;
  Index kept_bytes_ = 0;
};

}  // namespace kvattn::detail::inline KVATTN_ABI
