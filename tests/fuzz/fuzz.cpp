// A libFuzzer target for all that the library reads from outside: prompt files, and configurations.
//
// An input's first byte picks the target and the formats, and its second the number of ids to
// match. Random changes would never get past a checksum, so most inputs have theirs mended, and
// some are edits to a sound file.
#include <kvattn/kvattn.hpp>

#include <cmath>
#include <cstdlib>
#include <span>
#include <string>
#include <vector>

#include "support/files.hpp"
#include "support/forgery.hpp"

namespace kvattn::tests {
namespace {

void require(bool condition) {
  if (!condition) std::abort();
}

void fuzz_config(const std::string& text) {
  CacheConfig config;
  try {
    config = CacheConfig::parse(text).resolve({2, 96, 6});
  } catch (const ArgumentError&) {
    return;
  }
  require(CacheConfig::parse(config.to_string()) == config);
  require(dense_cache_bytes(config, {2, 96, 6}, {1, 1}) > 0);
}

/// The formats of two layers, and the sizes of their sound file.
struct Model {
  const char* dense;
  const char* paged;
  Index dim;
  Index page_size;
  Index length;  // enough that every run has tokens, and that the window frees some
};

/// seeds/ has a file of version 1 for the first, and of version 2 for the others.
constexpr Model models[] = {
    {"key_cache_precision=u4; key_cache_group_size=channel; value_cache_layout=0,2,3,1",
     "key_cache_precision=u4; key_cache_group_size=2; value_cache_layout=0,2,3,1", 2, 16, 70},
    {"key_cache_precision=compact4; value_cache_precision=compact3",
     "key_cache_precision=compact3; value_cache_precision=compact4", 6, 64, 210},
    {"key_cache_precision=compact3; value_cache_precision=s8",
     "key_cache_precision=bf16; value_cache_precision=compact3", 2, 64, 210}};

constexpr Index pages = 6;

/// Two layers that hold the same tokens. The paged one has a sliding window.
struct Layers {
  AnyDenseCache dense;
  AnyPagedCache paged;

  Layers(const Model& model, Index length)
      : dense(make_dense_cache(CacheConfig::parse(model.dense), {1, model.dim},
                               {.capacity = model.length + 20, .huge_pages = false})),
        paged(make_paged_cache(CacheConfig::parse(model.paged), {1, model.dim},
                               {.pages = pages,
                                .page_size = model.page_size,
                                .window = 8,
                                .keep_first = 1,
                                .huge_pages = false})) {
    const std::vector<float> ones(static_cast<std::size_t>(length * model.dim), 1);
    const ConstRows tokens = rows(ones.data(), length, 1, model.dim);
    paged.create(0);
    dense.append(0, tokens, tokens);
    paged.append(0, tokens, tokens);
    paged.trim(0);
  }
};

std::vector<std::int32_t> token_ids(Index count) {
  std::vector<std::int32_t> ids(static_cast<std::size_t>(count), 5);
  return ids;
}

const std::string& prompt_path() {
  static const Folder folder;
  static const std::string path = folder / "fuzz.kv";
  return path;
}

/// A model's sound file, after some `edits`: each is two bytes of a place, and a byte for it.
std::string edited_file(std::size_t model, const std::string& edits) {
  static std::string sound[std::size(models)];
  if (sound[model].empty()) {
    const Layers layers(models[model], models[model].length);
    const std::vector<std::int32_t> ids = token_ids(models[model].length);
    save_prompt(prompt_path(), {layers.dense, layers.paged}, 0, {"m", ids});
    sound[model] = read_file(prompt_path());
  }
  std::string file = sound[model];
  for (std::size_t i = 0; i + 3 <= edits.size(); i += 3) {
    const auto byte = [&](std::size_t at) { return static_cast<unsigned char>(edits[i + at]); };
    file[(byte(0) + 256U * byte(1)) % file.size()] = edits[i + 2];
  }
  return file;
}

void require_finite_attention(const CacheView& view, const Model& model, const Options& options) {
  const std::vector<float> query(static_cast<std::size_t>(model.dim));
  std::vector<float> output = query;
  attend(view, 0, rows(query.data(), 1, 1, model.dim), rows(output.data(), 1, 1, model.dim),
         options);
  for (const float x : output) require(std::isfinite(x));
}

/// `matched` is the number of ids to match, or 0 to load the whole file.
void fuzz_prompt(const Model& model, const std::string& file, Index matched) {
  write_file(prompt_path(), file);
  Layers layers(model, 3);
  const std::vector<std::int32_t> ids = token_ids(matched);
  LoadOptions options;
  if (matched > 0) options.match = ids;
  try {
    load_prompt(prompt_path(), {layers.dense, layers.paged}, 0, options);
  } catch (const Error&) {
    return require(layers.dense.length(0) == 3 && layers.paged.length(0) == 3);
  }
  // Whatever loads is a sequence that works.
  require_finite_attention(layers.paged.view(), model, {.causal = false});
  require_finite_attention(layers.dense.view(), model, {.causal = false, .window = 1});
  layers.paged.release(0);
  require(layers.paged.free_pages() == pages);
}

/// The same file in a `ModelCache`, which then takes a step.
void fuzz_model(const Model& model, Index matched) {
  const Shape shape{1, model.dim};
  ModelCache cache({layer_spec(CacheConfig::parse(model.dense), shape),
                    layer_spec(CacheConfig::parse(model.paged), shape, {8, 1})},
                   {.bytes = 1 << 20, .huge_pages = false});
  const std::vector<std::int32_t> ids = token_ids(matched);
  LoadOptions options;
  if (matched > 0) options.match = ids;
  try {
    load_prompt(prompt_path(), cache, 0, options);
  } catch (const Error&) {
    return require(cache.bytes_used() == 0);
  }
  cache.create(1, token_ids(model.length));
  const std::vector<float> zeros(static_cast<std::size_t>(2 * model.dim));
  std::vector<float> output = zeros;
  const ConstRows two = rows(zeros.data(), 2, 1, model.dim);
  Step step = cache.begin({{0, 1}, {1, 1}}, {5, 5});
  for (const Index layer : {0, 1}) {
    step.attend(layer, two, two, two, rows(output.data(), 2, 1, model.dim));
    for (const float x : output) require(std::isfinite(x));
  }
  step.commit();
}

void fuzz(std::span<const std::uint8_t> input) {
  enum Target { config, raw_file, mended_file, edits };
  if (input.size() < 2) return;
  const int target = input[0] % 4;
  const std::size_t model = input[0] / 4U % std::size(models);
  std::string rest(input.begin() + 2, input.end());
  if (target == config) return fuzz_config(rest);
  if (target == edits) rest = edited_file(model, rest);
  fuzz_prompt(models[model], target == raw_file ? rest : with_checksums(rest), input[1]);
  fuzz_model(models[model], input[1]);
}

}  // namespace
}  // namespace kvattn::tests

// NOLINTNEXTLINE(readability-identifier-naming): libFuzzer's name
extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  kvattn::tests::fuzz({data, size});
  return 0;
}
