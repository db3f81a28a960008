// Cuts text into added tokens and words, as a Hugging Face tokenizer.json describes it.
#pragma once

#include <unicode/regex.h>
#include <nlohmann/json_fwd.hpp>

#include <filesystem>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include "byte_pairs.hpp"

namespace engine {

class Tokenizer {
 public:
  explicit Tokenizer(const std::filesystem::path& file);

  /// `text` is UTF-8, and may spell out special tokens such as <|im_start|>.
  std::vector<Token> encode(const std::string& text) const;

  /// A token's bytes, which need not be whole characters.
  std::string decode(Token token) const;

 private:
  using Pattern = std::unique_ptr<icu::RegexPattern>;

  /// Tokens that are found by their whole text, before words are split.
  struct AddedTokens {
    std::map<std::string, Token> ids;
    Pattern pattern;

    /// Adds those in `text` to `tokens`, and calls `encode_rest(piece)` for what lies between.
    template <class EncodeRest>
    void encode(const icu::UnicodeString& text, std::vector<Token>& tokens,
                EncodeRest encode_rest) const;
  };

  void read_added_tokens(const nlohmann::json& list);
  void read_splitters(const nlohmann::json& step);
  icu::UnicodeString normalized(const icu::UnicodeString& text) const;
  void encode_plain(const icu::UnicodeString& text, std::vector<Token>& tokens) const;

  BytePairs byte_pairs_;
  AddedTokens raw_tokens_;         // found in the text as it is given
  AddedTokens normalized_tokens_;  // found in the rest, once that is normalized
  std::map<Token, std::string> added_texts_;
  std::vector<Pattern> splitters_;  // no merge crosses the start or the end of their matches
  bool normalizes_ = false;
};

}  // namespace engine
