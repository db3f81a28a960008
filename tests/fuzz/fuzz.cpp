// A libFuzzer target for all that the library reads from outside: prompt files, and configurations.
//
// An input's first byte picks the target, the formats and the file's extras, and its second the
// number of ids to match. Random changes would never get past a checksum, so most inputs have
// theirs mended, and some are edits to a sound file of version 3 or 4.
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
  const Shape shape = config.no_values.value_or(false) ? Shape{1, 96} : Shape{2, 96, 6};
  require(dense_cache_bytes(config, shape, {1, 1}) > 0);
}

/// The formats of two layers, and the sizes of their sound file.
struct Model {
  const char* dense;
  const char* paged;
  Index dim;
  Index page_size;
  Index length;  // enough that every run has tokens, and that the window frees some
  const char* saved_dense = dense;  // if the file's keys differ, loading converts them
};

/// seeds/ has a file of version 1 for the first, and of version 2 for the next two.
constexpr Model models[] = {
    {"key_cache_precision=u4; key_cache_group_size=channel; value_cache_layout=0,2,3,1",
     "key_cache_precision=u4; key_cache_group_size=2; value_cache_layout=0,2,3,1", 2, 16, 70},
    {"key_cache_precision=compact4; value_cache_precision=compact3",
     "key_cache_precision=compact3; value_cache_precision=compact4", 6, 64, 210},
    {"key_cache_precision=compact3; value_cache_precision=s8",
     "key_cache_precision=bf16; value_cache_precision=compact3", 2, 64, 210},
    {"u8", "u8", 6, 64, 210, "key_cache_precision=f16; value_cache_precision=u8"}};

/// What a file has beside keys and values. With any, it is of version 4.
enum class Extras { none, marks, marks_and_state };
constexpr unsigned extras_count = 3;

constexpr Index pages = 6;
constexpr Index state_layer = 2;
constexpr Index state_bytes = 5;
constexpr TokenMark file_marks[] = {{20, 30, 7}, {40, 50, 9}};

std::vector<float> ones(Index count) {
  std::vector<float> all(static_cast<std::size_t>(count), 1);
  return all;
}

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
    const std::vector<float> numbers = ones(length * model.dim);
    const ConstRows tokens = rows(numbers.data(), length, 1, model.dim);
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

/// The same two layers, and a recurrent one if the extras have its state.
ModelCache make_model_cache(const Model& model, Extras extras) {
  const Shape shape{1, model.dim};
  std::vector<LayerSpec> layers = {layer_spec(CacheConfig::parse(model.dense), shape),
                                   layer_spec(CacheConfig::parse(model.paged), shape, {8, 1})};
  if (extras == Extras::marks_and_state) layers.push_back(state_spec(state_bytes));
  return {layers, {.bytes = 1 << 20, .huge_pages = false}};
}

/// The dense layer is cut deeply first, so that its history has a pin if its keys can have one.
void save_version3(const Model& model) {
  constexpr Index kept = 40;
  Layers layers(model, model.length);
  layers.dense.truncate(0, kept);
  const std::vector<float> numbers = ones(model.length * model.dim);
  const ConstRows rest = rows(numbers.data(), model.length - kept, 1, model.dim);
  layers.dense.append(0, rest, rest);
  const std::vector<std::int32_t> ids = token_ids(model.length);
  save_prompt(prompt_path(), {layers.dense, layers.paged}, 0, {"m", ids});
}

void save_version4(const Model& model, Extras extras) {
  ModelCache cache = make_model_cache(model, extras);
  const std::vector<std::int32_t> ids = token_ids(model.length);
  const std::vector<float> numbers = ones(model.length * model.dim);
  const ConstRows tokens = rows(numbers.data(), model.length, 1, model.dim);
  cache.create(0, ids, {.marks = file_marks});
  Step step = cache.begin(0, ids);
  for (const Index layer : {0, 1}) step.append(layer, tokens, tokens);
  if (extras == Extras::marks_and_state) step.state(state_layer, 0)[0] = std::byte{1};
  step.commit();
  save_prompt(prompt_path(), cache, 0, {"m"});
}

/// As `with_checksums`, for a file whose last part is as long as a sound one with those extras has.
std::string with_all_checksums(std::string file, Extras extras) {
  const Index states = extras == Extras::marks_and_state ? 1 : 0;
  const std::size_t size = sizeof(detail::ExtrasRecord) + sizeof file_marks +
                           static_cast<std::size_t>(states * (8 + state_bytes));
  if (extras == Extras::none || file.size() < size + 8) return with_checksums(file);
  const std::size_t start = file.size() - size - 8;
  detail::Checksum checksum;
  checksum.add(std::as_bytes(std::span(file).subspan(start, size)));
  set_number(file, start + size, static_cast<Index>(checksum.value()));
  return with_checksums(file.substr(0, start)) + file.substr(start);
}

/// It checks that mending leaves the file as it is, and that it loads. Otherwise no edit to it
/// would get past the loader's checks, and nothing would show that.
std::string make_sound_file(const Model& model, Extras extras) {
  Model saved = model;
  saved.dense = model.saved_dense;
  extras == Extras::none ? save_version3(saved) : save_version4(saved, extras);
  std::string file = read_file(prompt_path());
  require(number_at(file, 8) == (extras == Extras::none ? 3 : 4));
  require(with_all_checksums(file, extras) == file);
  ModelCache cache = make_model_cache(model, extras);
  require(load_prompt(prompt_path(), cache, 0).length == model.length);
  return file;
}

/// A model's sound file, after some `edits`: each is two bytes of a place, and a byte for it.
std::string edited_file(std::size_t model, Extras extras, const std::string& edits) {
  static std::string sound_files[std::size(models)][extras_count];
  std::string& sound = sound_files[model][static_cast<std::size_t>(extras)];
  if (sound.empty()) sound = make_sound_file(models[model], extras);
  std::string file = sound;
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

/// The same file in a `ModelCache`, which then takes a step. If `matched` is odd, the file replaces
/// a live sequence that has the sound file's marks, so that a match can go past those.
void fuzz_model(const Model& model, Extras extras, Index matched) {
  ModelCache cache = make_model_cache(model, extras);
  CreateOptions marked;
  if (extras != Extras::none) marked.marks = file_marks;
  if (matched % 2 == 1) cache.create(0, {}, marked);
  const Index used = matched % 2 == 1 ? cache.bytes_used() : 0;
  const std::vector<std::int32_t> ids = token_ids(matched);
  LoadOptions options;
  if (matched > 0) options.match = ids;
  try {
    load_prompt(prompt_path(), cache, 0, options);
  } catch (const Error&) {
    return require(cache.bytes_used() == used);
  }
  cache.create(1, token_ids(model.length), marked);
  const std::vector<float> zeros(static_cast<std::size_t>(2 * model.dim));
  std::vector<float> output = zeros;
  const ConstRows two = rows(zeros.data(), 2, 1, model.dim);
  Step step = cache.begin({{0, 1}, {1, 1}}, {5, 5});
  for (const Index layer : {0, 1}) {
    step.attend(layer, two, two, two, rows(output.data(), 2, 1, model.dim));
    for (const float x : output) require(std::isfinite(x));
  }
  for (Index sequence = 0; extras == Extras::marks_and_state && sequence < 2; ++sequence) {
    require(std::ssize(step.state(state_layer, sequence)) == state_bytes);
  }
  step.commit();
}

void fuzz(std::span<const std::uint8_t> input) {
  enum Target { config, raw_file, mended_file, edits };
  if (input.size() < 2) return;
  const int target = input[0] % 4;
  const std::size_t model = input[0] / 4U % std::size(models);
  const auto extras = static_cast<Extras>(input[0] / 4U / std::size(models) % extras_count);
  std::string rest(input.begin() + 2, input.end());
  if (target == config) return fuzz_config(rest);
  if (target == edits) rest = edited_file(model, extras, rest);
  fuzz_prompt(models[model], target == raw_file ? rest : with_all_checksums(rest, extras),
              input[1]);
  fuzz_model(models[model], extras, input[1]);
}

}  // namespace
}  // namespace kvattn::tests

// NOLINTNEXTLINE(readability-identifier-naming): libFuzzer's name
extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  kvattn::tests::fuzz({data, size});
  return 0;
}
