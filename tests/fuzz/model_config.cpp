// A libFuzzer target for the tuner's reader of a model's config.json. An input is the file's text.
#include "tune/config/model_config.hpp"

#include <cstdint>
#include <cstdlib>
#include <string>

namespace kvattn::bench {
namespace {

void require(bool condition) {
  if (!condition) std::abort();
}

/// The reader may throw only ArgumentError. In a model that it returns, each layer must refer to
/// kinds that exist, and to an owner that comes before it.
void fuzz(const std::string& text) {
  Model model;
  try {
    model = parse_model_config(text);
  } catch (const ArgumentError&) {
    return;
  }
  const Index kinds = std::ssize(model.kinds);
  require(kinds > 0 && model.context > 0);
  for (const LayerKind& kind : model.kinds) require(!describe(kind).empty());
  for (Index number = 0; const Layer& layer : model.layers) {
    require(layer.kind < kinds && layer.index < kinds && layer.owner < number);
    ++number;
  }
}

}  // namespace
}  // namespace kvattn::bench

// NOLINTNEXTLINE(readability-identifier-naming): libFuzzer's name
extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  kvattn::bench::fuzz(std::string(data, data + size));
  return 0;
}
