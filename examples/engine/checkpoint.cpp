#include "checkpoint.hpp"

#include <fmt/ranges.h>

#include <bit>
#include <span>

#include "files.hpp"

namespace engine {
namespace {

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

Checkpoint::Checkpoint(const Path& folder) : config_(read_config(folder)) {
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
