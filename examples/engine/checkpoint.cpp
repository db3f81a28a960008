#include "checkpoint.hpp"

#include <fmt/ranges.h>

#include <bit>
#include <span>

#include "files.hpp"

namespace engine {
namespace {

Index size_setting(const Json& json, const char* name, Index usual = 0) {
  const Index size = setting(json, name, usual);
  if (size < 1 || size > 1 << 24) fail("{} must be given, from 1 to {}", name, 1 << 24);
  return size;
}

void require(const Json& json, const char* name, const Json& supported) {
  if (setting(json, name, supported) != supported) {
    fail("{} is {}; this engine has only {}", name, json[name].dump(), supported.dump());
  }
}

ModelConfig parse_config(const Json& json) {
  const auto type = setting<std::string>(json, "model_type", "");
  if (type != "llama" && type != "qwen2") fail("model_type is '{}', not llama or qwen2", type);
  const Json rope = setting(json, "rope_parameters", setting(json, "rope_scaling", Json::object()));
  require(rope, "rope_type", "default");
  require(rope, "type", "default");
  require(json, "hidden_act", "silu");
  require(json, "use_sliding_window", false);

  const Index hidden = size_setting(json, "hidden_size");
  const Index heads = size_setting(json, "num_attention_heads");
  const Index head_dim = size_setting(json, "head_dim", hidden / heads);
  if (head_dim % 2 != 0) fail("head_dim is {}; rotary embeddings need an even one", head_dim);
  const Json ends = setting(json, "eos_token_id", Json::array());
  return {.layers = size_setting(json, "num_hidden_layers"),
          .hidden = hidden,
          .intermediate = size_setting(json, "intermediate_size"),
          .query_heads = heads,
          .kv_heads = size_setting(json, "num_key_value_heads", heads),
          .head_dim = head_dim,
          .vocabulary = size_setting(json, "vocab_size"),
          .longest_context = size_setting(json, "max_position_embeddings"),
          .rope_base = setting(rope, "rope_theta", setting(json, "rope_theta", 10000.0F)),
          .norm_epsilon = setting(json, "rms_norm_eps", 1e-6F),
          .tied_embeddings = setting(json, "tie_word_embeddings", false),
          .end_tokens = (ends.is_array() ? ends : Json::array({ends})).get<std::vector<Token>>()};
}

/// FNV-1a, a number at a time.
std::uint64_t mix(std::uint64_t hash, std::span<const float> numbers) {
  for (const float x : numbers) hash = (hash ^ std::bit_cast<std::uint32_t>(x)) * 0x100000001b3;
  return hash;
}

template <class Stored>
Weights read_as(std::istream& file, Index rows, Index columns) {
  Eigen::Matrix<Stored, Eigen::Dynamic, Eigen::Dynamic, Eigen::RowMajor> stored(rows, columns);
  file.read(reinterpret_cast<char*>(stored.data()), stored.size() * Index{sizeof(Stored)});
  return stored.template cast<float>();
}

}  // namespace

Checkpoint::Checkpoint(const Path& folder) {
  const std::string text = read_file(folder / "config.json");
  config_ = reading(folder / "config.json", [&] { return parse_config(Json::parse(text)); });
  fingerprint_ = mix(0, std::array{config_.rope_base, config_.norm_epsilon});
  for (const auto& entry : std::filesystem::directory_iterator(folder)) {
    const Path& file = entry.path();
    if (file.extension() == ".safetensors") reading(file, [&] { list_tensors(file); });
  }
  if (tensors_.empty()) fail("{} has no .safetensors file", folder.string());
}

/// The file is the size of its header as 8 bytes, the header as JSON, and then the data.
void Checkpoint::list_tensors(const Path& file) {
  std::ifstream stream(file, std::ios::binary);
  Index header_bytes = 0;
  stream.read(reinterpret_cast<char*>(&header_bytes), sizeof header_bytes);
  const Index rest = static_cast<Index>(file_size(file)) - 8;
  if (header_bytes < 2 || header_bytes > rest) fail("it is cut short, or no safetensors file");
  std::string text(static_cast<std::size_t>(header_bytes), ' ');
  stream.read(text.data(), header_bytes);
  const Json header = Json::parse(text);
  for (const auto& [name, entry] : header.items()) {
    if (name == "__metadata__") continue;
    const auto [first, end] = entry.at("data_offsets").get<std::array<Index, 2>>();
    if (first < 0 || end < first || end > rest - header_bytes) fail("it is cut short at {}", name);
    if (has(name)) fail("{} is in {} too", name, tensors_[name].file.string());
    tensors_[name] = {file, entry.at("dtype"), entry.at("shape"), 8 + header_bytes + first,
                      end - first};
  }
}

Weights Checkpoint::read(const std::string& name, const std::vector<Index>& shape) {
  if (!has(name)) fail("the model lacks the tensor {}", name);
  const Tensor& tensor = tensors_.at(name);
  if (tensor.shape != shape) {
    fail("{} has the shape {}, but config.json implies {}", name, tensor.shape, shape);
  }
  const Index columns = shape.size() > 1 ? shape[1] : 1;
  const bool narrow = tensor.type == "BF16" || tensor.type == "F16";
  if (!narrow && tensor.type != "F32") fail("{} is {}, not F32, F16 or BF16", name, tensor.type);
  if (tensor.bytes / (narrow ? 2 : 4) / columns != shape[0]) fail("{} has the wrong size", name);

  std::ifstream file(tensor.file, std::ios::binary);
  file.seekg(tensor.start);
  const auto read_16 = tensor.type == "F16" ? read_as<Eigen::half> : read_as<Eigen::bfloat16>;
  Weights weights = (narrow ? read_16 : read_as<float>)(file, shape[0], columns);
  if (!file) fail("cannot read {} from {}", name, tensor.file.string());
  fingerprint_ = mix(fingerprint_, {weights.data(), static_cast<std::size_t>(weights.size())});
  return weights;
}

}  // namespace engine
