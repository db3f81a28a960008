// Byte-level byte-pair encoding, as a Hugging Face tokenizer.json describes it.
#pragma once

#include <unicode/regex.h>
#include <nlohmann/json_fwd.hpp>

#include <array>
#include <cstdint>
#include <filesystem>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

namespace engine {

using Token = std::int32_t;

class Tokenizer {
 public:
  explicit Tokenizer(const std::filesystem::path& file);

  /// `text` is UTF-8, and may spell out special tokens such as <|im_start|>.
  std::vector<Token> encode(const std::string& text) const;

  /// A token's bytes, which need not be whole characters.
  std::string decode(Token token) const;

 private:
  using Pattern = std::unique_ptr<icu::RegexPattern>;

  struct Merge {
    std::size_t rank;
    Token result;
  };

  void read_vocabulary(const nlohmann::json& model);
  void read_special_tokens(const nlohmann::json& list);
  void read_splitters(const nlohmann::json& step);
  void encode_plain(icu::UnicodeString text, std::vector<Token>& tokens) const;
  std::vector<Token> encode_word(const std::string& word) const;

  std::map<Token, std::string> bytes_of_;
  std::array<std::optional<Token>, 256> token_of_byte_;
  std::map<std::pair<Token, Token>, Merge> merges_;
  std::map<std::string, Token> special_tokens_;
  Pattern special_pattern_;
  std::vector<Pattern> splitters_;  // no merge crosses the start or the end of their matches
  bool normalizes_ = false;
};

}  // namespace engine
