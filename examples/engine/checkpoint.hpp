// A Hugging Face model folder: its settings, and the tensors of its safetensors files.
#pragma once

#include <kvattn/interop/eigen.hpp>
#include <kvattn/kvattn.hpp>

#include <Eigen/Core>

#include <cstdint>
#include <filesystem>
#include <map>
#include <string>
#include <vector>

#include "config.hpp"

namespace engine {

using Weights = Eigen::Matrix<float, Eigen::Dynamic, Eigen::Dynamic, Eigen::RowMajor>;

class Checkpoint {
 public:
  explicit Checkpoint(const std::filesystem::path& folder);

  const ModelConfig& config() const { return config_; }
  bool has(const std::string& name) const { return tensors_.contains(name); }

  /// As float32. A vector has one column.
  Weights read(const std::string& name, const std::vector<Index>& shape);

  /// Changes with the settings, and with any tensor that has been read.
  std::uint64_t fingerprint() const { return fingerprint_; }

 private:
  struct Tensor {
    std::filesystem::path file;
    std::string type;
    std::vector<Index> shape;
    Index start;
    Index bytes;
  };

  void list_tensors(const std::filesystem::path& file);

  ModelConfig config_;
  std::map<std::string, Tensor> tensors_;
  std::uint64_t fingerprint_ = 0;
};

}  // namespace engine
