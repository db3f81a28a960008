// Byte-pair encoding of one word: the "model" of a Hugging Face tokenizer.json.
#pragma once

#include <nlohmann/json_fwd.hpp>

#include <array>
#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <vector>

namespace engine {

using Token = std::int32_t;

class BytePairs {
 public:
  BytePairs() = default;
  explicit BytePairs(const nlohmann::json& model);

  /// Starts from a token for each byte, and merges the neighbours of the lowest rank, leftmost
  /// first, while any can be merged. It takes n log n steps for n bytes.
  std::vector<Token> encode(const std::string& word) const;

  /// Empty for an id that the vocabulary lacks, as a model may have spare ones.
  std::string decode(Token token) const;

 private:
  struct Merge {
    std::size_t rank;
    Token result;
  };

  void read_vocabulary(const nlohmann::json& vocabulary);
  void read_merges(const nlohmann::json& merges, const nlohmann::json& vocabulary);
  std::vector<Token> tokens_of_bytes(const std::string& word) const;

  std::map<Token, std::string> bytes_of_;
  std::array<std::optional<Token>, 256> token_of_byte_;
  std::map<std::pair<Token, Token>, Merge> merges_;
  std::optional<Token> unknown_;  // stands for a byte that has no token
  bool fuses_unknown_ = false;    // whether one stands for a whole run of such bytes
};

}  // namespace engine
