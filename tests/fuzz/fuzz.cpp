// A libFuzzer target for all that the library reads from outside: prompt files, and configurations.
//
// An input's first byte picks the target. Random changes would never get past a checksum, so most
// inputs are edits to a sound file whose checksums are then mended.
#include <kvattn/kvattn.hpp>

#include <cmath>
#include <cstdlib>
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

/// Two layers that hold the same tokens.
struct Layers {
  using Values = Store<F16, Order<0, 2, 3, 1>>;
  DenseCache<Store<U4<ByChannel>>, Values> dense{{1, 2}, {1, 90, false}};
  PagedCache<Store<U4<2>>, Values> paged{{1, 2}, {6, 16, 8, 1, 0, false}};

  explicit Layers(Index length) {
    const std::vector<float> ones(static_cast<std::size_t>(2 * length), 1);
    const ConstRows tokens = rows(ones.data(), length, 1, 2);
    paged.create(0);
    dense.append(0, tokens, tokens);
    paged.append(0, tokens, tokens);
    paged.trim(0);
  }
};

void fuzz_prompt(unsigned mode, const std::string& input) {
  static const Folder folder;
  static const std::vector<std::int32_t> ids(70, 5);
  const std::string path = folder / "fuzz.kv";
  static const std::string sound = [&] {
    const Layers layers(70);
    save_prompt(path, {layers.dense, layers.paged}, 0, {"m", ids});
    return read_file(path);
  }();

  std::string file = input;
  if (mode % 4 == 3) {
    file = sound;
    for (std::size_t i = 0; i + 3 <= input.size(); i += 3) {  // a place, and a byte for it
      const auto byte = [&](std::size_t at) { return static_cast<unsigned char>(input[i + at]); };
      file[(byte(0) + 256U * byte(1)) % file.size()] = input[i + 2];
    }
  }
  write_file(path, mode % 4 == 1 ? file : with_checksums(file));

  Layers layers(3);
  LoadOptions options;
  if (mode >= 64) options.match = std::span(ids).first(mode / 4 + 7);
  try {
    load_prompt(path, {layers.dense, layers.paged}, 0, options);
  } catch (const Error&) {
    return require(layers.dense.length(0) == 3 && layers.paged.length(0) == 3);
  }
  // Whatever loads is a sequence that works.
  const float query[2] = {};
  float output[2] = {};
  attend(layers.paged, 0, rows(query, 1, 1, 2), rows(output, 1, 1, 2), {.causal = false});
  require(std::isfinite(output[0]));
  attend(layers.dense, 0, rows(query, 1, 1, 2), rows(output, 1, 1, 2),
         {.causal = false, .window = 1});
  require(std::isfinite(output[0]));
  layers.paged.release(0);
  require(layers.paged.free_pages() == 6);
}

}  // namespace
}  // namespace kvattn::tests

// NOLINTNEXTLINE(readability-identifier-naming): libFuzzer's name
extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  if (size == 0) return 0;
  const std::string rest(data + 1, data + size);
  data[0] % 4 == 0 ? kvattn::tests::fuzz_config(rest) : kvattn::tests::fuzz_prompt(data[0], rest);
  return 0;
}
