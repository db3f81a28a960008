// A made-up model whose keys, values and states depend on all earlier tokens, as a real one's do.
// It checks each step of a `ModelCache` against dense caches that are filled anew.
#pragma once

#include <kvattn/kvattn.hpp>

#include <numeric>

#include "support/subjects.hpp"

namespace kvattn::tests {

using Ids = std::vector<std::int32_t>;

inline Ids ids_from(std::int32_t first, Index count) {
  Ids ids(to_size(count));
  std::iota(ids.begin(), ids.end(), first);
  return ids;
}

inline Ids operator+(Ids a, const Ids& b) {
  a.insert(a.end(), b.begin(), b.end());
  return a;
}

inline Ids part_of(const Ids& ids, Index first, Index end) {
  return {ids.begin() + first, ids.begin() + end};
}

inline std::uint64_t mixed(std::uint64_t a, std::uint64_t b) {
  a = (a ^ b) * 0x9e3779b97f4a7c15U + 1;
  a = (a ^ a >> 31) * 0xbf58476d1ce4e5b9U;
  return a ^ a >> 29;
}

/// What a sequence should hold. Each token has a seed, from which its keys and values come.
struct Text {
  Index scope = 0;
  std::vector<TokenMark> marks = {};
  Ids ids = {};
  std::vector<std::uint64_t> seeds = {};
  bool is_worn = false;  // a cut or an edit may have rounded its keys again

  Index length() const { return std::ssize(ids); }
  CreateOptions options() const { return {scope, marks}; }
  std::uint64_t last_seed() const { return seeds.empty() ? 0 : seeds.back(); }

  void add(const Ids& more, const std::vector<Index>& parents = {}) {
    const Index start = length();
    for (std::size_t i = 0; i < more.size(); ++i) {
      const Index parent = parents.empty() ? length() - 1 : start + parents[i];
      std::uint64_t seed = parent < 0 ? to_size(scope) : seeds[to_size(parent)];
      for (const TokenMark& mark : marks) {
        if (length() >= mark.first && length() < mark.end) seed = mixed(seed, mark.key);
      }
      seeds.push_back(mixed(seed, to_size(more[i])));
      ids.push_back(more[i]);
    }
  }

  void keep(Index first, const std::vector<Index>& positions) {
    std::erase_if(marks, [&](const TokenMark& mark) {
      return mark.first >= first && (mark.first < length() || !positions.empty());
    });
    for (const Index position : positions) {
      ids[to_size(first)] = ids[to_size(position)];
      seeds[to_size(first++)] = seeds[to_size(position)];
    }
    ids.resize(to_size(first));
    seeds.resize(to_size(first));
  }
};

struct PlainLayer {
  std::string config = {};
  Shape shape = {1, 32};
  LayerOptions options = {};
  Index owner = -1;
  Index state_bytes = 0;

  bool has_keys() const { return !config.empty(); }
  bool is_latent() const { return shape.value_dim > 0 && shape.value_dim < shape.key_dim; }
  Index value_dim() const { return shape.value_dim > 0 ? shape.value_dim : shape.key_dim; }
};

/// A request of a step. `text` has its tokens already.
struct Feed {
  Index id;
  const Text* text;
  Index count;
  std::vector<Index> parents = {};

  Index start() const { return text->length() - count; }
};

class PlainModel {
 public:
  PlainModel(std::initializer_list<PlainLayer> layers) : layers_(layers) {}

  Index layers() const { return std::ssize(layers_); }
  bool has_states() const {
    return std::ranges::any_of(layers_,
                               [](const PlainLayer& each) { return each.state_bytes > 0; });
  }

  std::vector<LayerSpec> specs() const {
    std::vector<LayerSpec> all;
    for (const PlainLayer& each : layers_) {
      if (each.has_keys()) {
        all.push_back(layer_spec(CacheConfig::parse(each.config), each.shape, each.options));
      } else {
        all.push_back(each.owner >= 0 ? reader_spec(each.owner) : state_spec(each.state_bytes));
      }
    }
    return all;
  }

  ModelCache cache(Index bytes = Index{256} << 20, Index every = 1024) const {
    return {specs(), {bytes, every}};
  }

  static std::vector<Request> batch_of(const std::vector<Feed>& feeds) {
    std::vector<Request> batch;
    batch.reserve(feeds.size());
    for (const Feed& feed : feeds) {
      batch.push_back({.sequence = feed.id, .queries = feed.count, .parents = feed.parents});
    }
    return batch;
  }

  static Step begin(ModelCache& cache, const std::vector<Feed>& feeds) {
    Ids ids;
    for (const Feed& feed : feeds) {
      ids = ids + part_of(feed.text->ids, feed.start(), feed.text->length());
    }
    return cache.begin(batch_of(feeds), ids);
  }

  /// Runs the first so many layers, or all, and checks their results.
  void run(Step& step, const std::vector<Feed>& feeds, Index count = -1) const {
    for (Index layer = 0; layer < (count < 0 ? layers() : count); ++layer) {
      SCOPED_TRACE("layer " + std::to_string(layer));
      at(layer).state_bytes > 0 ? update_states(step, layer, feeds) : attend(step, layer, feeds);
    }
  }

  /// Feeds a sequence some ids, in steps that end where the cache says.
  void feed(ModelCache& cache, Index id, Text& text, Ids ids, Index chunk = 4096) const {
    while (!ids.empty()) {
      const Index count = std::min(chunk, cache.step_size(id, ids));
      text.add(part_of(ids, 0, count));
      const std::vector<Feed> feeds{{id, &text, count}};
      Step step = begin(cache, feeds);
      run(step, feeds);
      step.commit();
      ids = part_of(ids, count, std::ssize(ids));
    }
  }

  /// Creates a sequence, computes the rest of its prompt, and returns how much was reused.
  Index start(ModelCache& cache, Index id, Text& text, const Ids& prompt) const {
    const Index reused = cache.create(id, prompt, text.options());
    text.add(part_of(prompt, 0, reused));
    feed(cache, id, text, part_of(prompt, reused, std::ssize(prompt)));
    return reused;
  }

  /// The same for a request that is released after its `answer`.
  Index serve(ModelCache& cache, const Ids& prompt, const Ids& answer = {}, Text text = {}) const {
    const Index reused = start(cache, -1, text, prompt);
    feed(cache, -1, text, answer);
    cache.release(-1);
    return reused;
  }

  /// What a sequence holds of its latest tokens, in every layer.
  std::vector<std::uint32_t> stored_bits(const ModelCache& cache, Index id) const {
    std::vector<std::uint32_t> all;
    for (Index layer = 0; layer < layers(); ++layer) {
      const PlainLayer& own = at(layer);
      if (!own.has_keys()) continue;
      const Index length = cache.length(id);
      const Index count = own.options.window > 0 ? std::min(length, own.options.window) : length;
      Tokens tokens{{count, own.shape.heads, own.shape.key_dim},
                    {count, own.shape.heads, own.value_dim()}};
      cache.read(layer, id, length - count, tokens.keys, tokens.values);
      for (const Tensor* const side : {&tokens.keys, &tokens.values}) {
        const std::vector<std::uint32_t> bits = side->bits();
        all.insert(all.end(), bits.begin(), bits.end());
      }
    }
    return all;
  }

  /// Sets a sequence's states to those after a text.
  void write_states(Step& step, Index id, const Text& text) const {
    for (Index layer = 0; layer < layers(); ++layer) {
      if (at(layer).state_bytes == 0) continue;
      std::ranges::copy(state_after(layer, text.last_seed()), step.state(layer, id).begin());
    }
  }

  Tokens tokens(Index layer, const Text& text, Index first, Index end) const {
    const PlainLayer& own = at(layer);
    return {numbers(text, {first, end}, 3 * layer, own.shape.heads, own.shape.key_dim),
            numbers(text, {first, end}, 3 * layer + 1, own.shape.heads, own.value_dim())};
  }

 private:
  const PlainLayer& at(Index layer) const { return layers_[to_size(layer)]; }

  static Tensor numbers(const Text& text, detail::Range range, Index salt, Index heads, Index dim) {
    Tensor tensor(range.size(), heads, dim);
    float* next = tensor.data.data();
    for (Index t = range.first; t < range.end; ++t) {
      std::uint64_t bits = mixed(text.seeds[to_size(t)], to_size(salt));
      for (Index i = 0; i < heads * dim; ++i) {
        bits = bits * 6364136223846793005U + 1;
        *next++ = static_cast<float>(bits >> 44) / (1 << 18) - 2;
      }
    }
    return tensor;
  }

  std::vector<std::byte> state_after(Index layer, std::uint64_t seed) const {
    std::vector<std::byte> state(to_size(at(layer).state_bytes));
    for (std::size_t i = 0; seed != 0 && i < state.size(); ++i) {
      state[i] = static_cast<std::byte>(mixed(seed, i + to_size(layer)));
    }
    return state;
  }

  void update_states(Step& step, Index layer, const std::vector<Feed>& feeds) const {
    for (const Feed& feed : feeds) {
      if (feed.count == 0) continue;
      const std::span<std::byte> state = step.state(layer, feed.id);
      const std::uint64_t last =
          feed.start() == 0 ? 0 : feed.text->seeds[to_size(feed.start() - 1)];
      EXPECT_TRUE(std::ranges::equal(state, state_after(layer, last))) << "sequence " << feed.id;
      std::ranges::copy(state_after(layer, feed.text->last_seed()), state.begin());
    }
  }

  static Tensor queries(Index layer, const Shape& shape, const Feed& feed) {
    return numbers(*feed.text, {feed.start(), feed.text->length()}, 3 * layer + 2, 2 * shape.heads,
                   shape.key_dim);
  }

  void attend(Step& step, Index layer, const std::vector<Feed>& feeds) const {
    const Index owner = at(layer).has_keys() ? layer : at(layer).owner;
    const PlainLayer& own = at(owner);
    Tokens added = tokens(owner, {}, 0, 0);
    Tensor asked(0, 2 * own.shape.heads, own.shape.key_dim);
    for (const Feed& feed : feeds) {
      added.extend(tokens(owner, *feed.text, feed.start(), feed.text->length()));
      asked.extend(queries(layer, own.shape, feed));
    }
    Tensor outputs(asked.tokens, asked.heads, own.value_dim());
    step.attend(layer, owner == layer ? added.keys : ConstRows{},
                owner == layer && !own.is_latent() ? added.values : ConstRows{}, asked, outputs,
                {.scale = 0.1F});
    const bool has_tails =
        layer_spec(CacheConfig::parse(own.config), own.shape).page->exact_keys > 0;
    for (Index row = 0; const Feed& feed : feeds) {
      SCOPED_TRACE("sequence " + std::to_string(feed.id) + " at " + std::to_string(feed.start()));
      const Tensor found = outputs.slice(std::exchange(row, row + feed.count), feed.count);
      if (feed.count > 0) {
        compare(found, expected(layer, owner, feed), has_tails && feed.text->is_worn);
      }
    }
  }

  Tensor expected(Index layer, Index owner, const Feed& feed) const {
    const PlainLayer& own = at(owner);
    AnyDenseCache cache = make_dense_cache(CacheConfig::parse(own.config), own.shape,
                                           {1, feed.text->length(), /*huge_pages=*/false});
    const Tokens old = tokens(owner, *feed.text, 0, feed.start());
    const Tokens added = tokens(owner, *feed.text, feed.start(), feed.text->length());
    cache.append(0, old.keys, own.is_latent() ? ConstRows{} : old.values);
    Options options{.scale = 0.1F, .keep_first = own.options.keep_first};
    if (own.options.window > 0) options.window = own.options.window;
    Tensor outputs(feed.count, 2 * own.shape.heads, own.value_dim());
    append_and_attend(cache, {{.queries = feed.count, .parents = feed.parents}}, added.keys,
                      own.is_latent() ? ConstRows{} : added.values, queries(layer, own.shape, feed),
                      outputs, options);
    return outputs;
  }

  /// Wrong tokens would give an error of about 1.
  static void compare(const Tensor& found, const Tensor& wanted, bool is_worn) {
    if (!is_worn) {
      EXPECT_TRUE(found.bits() == wanted.bits());
      return;
    }
    double error = 0;
    double size = 0;
    for (std::size_t i = 0; i < found.data.size(); ++i) {
      error += std::pow(found.data[i] - wanted.data[i], 2);
      size += std::pow(wanted.data[i], 2);
    }
    EXPECT_LT(std::sqrt(error / size), 0.3);
  }

  std::vector<PlainLayer> layers_;
};

inline constexpr const char* grouped_u8 = "key_cache_precision=u8,value_cache_precision=u8";

/// A sequence of these can go on from any token.
inline PlainModel full_model() {
  return {{"f16"},
          {std::string(grouped_u8) + ",key_cache_layout=2310", {2, 32}},
          {"kv_cache_precision=bf16,values_shared_with_keys=true", {1, 48, 32}}};
}

/// And of these from any multiple of 64.
inline PlainModel channel_model() { return {{"u8"}, {"u8", {2, 32}}, {.owner = 0}}; }

inline PlainModel window_model() {
  return {{grouped_u8, {1, 32}, {.window = 100}},
          {grouped_u8},
          {"f16", {1, 32}, {.window = 40, .keep_first = 4, .slack = 70}},
          {grouped_u8, {2, 32}, {.window = 100}}};
}

inline PlainModel compact_model() {
  return {{"compact4", {1, 32}, {.window = 150}},
          {"compact4"},
          {"key_cache_precision=u4,key_cache_group_size=channel,value_cache_precision=u8"},
          {"compact4", {2, 32}, {.window = 150}},
          {.owner = 0},
          {.owner = 2}};
}

inline PlainModel hybrid_model() {
  return {
      {.state_bytes = 100}, {"compact4"}, {.state_bytes = 5000}, {"f16", {1, 32}, {.window = 64}}};
}

inline PlainModel recurrent_model() { return {{.state_bytes = 3}, {.state_bytes = 4096}}; }

struct NamedModel {
  const char* name;
  PlainModel (*make)();

  friend std::ostream& operator<<(std::ostream& out, const NamedModel& model) {
    return out << model.name;
  }
};

inline constexpr NamedModel all_models[] = {
    {"full", full_model},       {"channel", channel_model}, {"window", window_model},
    {"compact", compact_model}, {"hybrid", hybrid_model},   {"recurrent", recurrent_model}};

class EachModel : public ::testing::TestWithParam<NamedModel> {
 protected:
  PlainModel model = GetParam().make();
};

}  // namespace kvattn::tests
