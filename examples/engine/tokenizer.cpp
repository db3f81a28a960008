#include "tokenizer.hpp"

#include <unicode/normalizer2.h>

#include <algorithm>
#include <utility>

#include "files.hpp"

namespace engine {
namespace {

using Text = icu::UnicodeString;

std::string to_utf8(const Text& text) {
  std::string bytes;
  return text.toUTF8String(bytes);
}

void check(UErrorCode status, const std::string& what) {
  if (status > U_ZERO_ERROR) fail("cannot {}: {}", what, u_errorName(status));
}

std::unique_ptr<icu::RegexPattern> compile(const std::string& pattern) {
  UErrorCode status = U_ZERO_ERROR;
  std::unique_ptr<icu::RegexPattern> compiled(
      icu::RegexPattern::compile(Text::fromUTF8(pattern), 0, status));
  check(status, "compile " + pattern);
  return compiled;
}

/// Adds the matches, and what lies between them, to `pieces`.
void split(const Text& text, const icu::RegexPattern& pattern, std::vector<Text>& pieces) {
  UErrorCode status = U_ZERO_ERROR;
  const std::unique_ptr<icu::RegexMatcher> matcher(pattern.matcher(text, status));
  check(status, "split the text");
  std::int32_t done = 0;
  const auto cut_at = [&](std::int32_t end) {
    if (end > done) pieces.emplace_back(text, done, end - done);
    done = end;
  };
  while (matcher->find(status) != 0) {
    cut_at(matcher->start(status));
    cut_at(matcher->end(status));
  }
  check(status, "split the text");
  cut_at(text.length());
}

/// A vocabulary spells the printable bytes as in Latin-1, and the others as U+0100 and on.
std::map<char16_t, char> byte_spellings() {
  std::map<char16_t, char> bytes;
  char16_t spare = 0x100;
  for (char16_t byte = 0; byte < 0x100; ++byte) {
    const bool printable = (byte > 0x20 && byte < 0x7f) || (byte > 0xa0 && byte != 0xad);
    bytes[printable ? byte : spare++] = static_cast<char>(byte);
  }
  return bytes;
}

/// Whether a post-processor leaves the tokens as they are.
bool adds_nothing(const Json& step) {
  return step.is_null() || step.at("type") == "ByteLevel" ||
         (step.at("type") == "TemplateProcessing" && step.at("single").size() == 1);
}

}  // namespace

Tokenizer::Tokenizer(const Path& file) {
  const std::string text = read_file(file);
  reading(file, [&] {
    Json json = Json::parse(text);
    normalizes_ = !json["normalizer"].is_null();
    if (json["model"]["type"] != "BPE" || json["decoder"]["type"] != "ByteLevel" ||
        json["model"]["ignore_merges"] == true || !adds_nothing(json["post_processor"]) ||
        (normalizes_ && json["normalizer"]["type"] != "NFC")) {
      fail("this engine has only plain byte-level BPE, as in SmolLM2 and Qwen2.5");
    }
    read_vocabulary(json["model"]);
    read_special_tokens(json["added_tokens"]);
    const Json& steps = json["pre_tokenizer"];
    for (const Json& step : setting(steps, "pretokenizers", Json::array({steps}))) {
      read_splitters(step);
    }
  });
}

void Tokenizer::read_vocabulary(const Json& model) {
  const std::map<char16_t, char> spellings = byte_spellings();
  const Json& vocabulary = model.at("vocab");
  for (const auto& [spelled, token] : vocabulary.items()) {
    const Text letters = Text::fromUTF8(spelled);
    std::string& bytes = bytes_of_[token];
    for (std::int32_t i = 0; i < letters.length(); ++i) {
      if (spellings.contains(letters[i])) bytes += spellings.at(letters[i]);
    }
    if (letters.length() == 1 && bytes.size() == 1) {
      token_of_byte_[static_cast<unsigned char>(bytes[0])] = token.get<Token>();
    }
  }
  for (const Json& merge : model.at("merges")) {
    // Older files have "a b", and newer ones ["a", "b"].
    const std::string first = merge.is_array() ? merge.at(0) : merge;
    const std::string left = first.substr(0, first.find(' '));
    const std::string right =
        merge.is_array() ? merge.at(1).get<std::string>() : first.substr(left.size() + 1);
    merges_.try_emplace({vocabulary.at(left), vocabulary.at(right)},
                        Merge{merges_.size(), vocabulary.at(left + right)});
  }
}

void Tokenizer::read_special_tokens(const Json& list) {
  for (const Json& entry : list) {
    special_tokens_[entry.at("content")] = entry.at("id");
    bytes_of_[entry.at("id")] = entry.at("content");
  }
  // In order, a token follows those that it starts with. The longer must be tried first.
  std::string pattern = "(?!)";
  for (const auto& entry : special_tokens_) pattern.insert(0, "\\Q" + entry.first + "\\E|");
  special_pattern_ = compile(pattern);
}

void Tokenizer::read_splitters(const Json& step) {
  const std::string type = step.at("type");
  if (type == "Digits") {
    splitters_.push_back(compile(step.at("individual_digits") == true ? "\\p{N}" : "\\p{N}+"));
  } else if (type == "Split" && step.at("behavior") == "Isolated") {
    splitters_.push_back(compile(step.at("pattern").at("Regex")));
  } else if (type != "ByteLevel" || step.at("add_prefix_space") == true) {
    fail("this engine lacks the pre-tokenizer {}", step.dump());
  } else if (setting(step, "use_regex", true)) {
    splitters_.push_back(
        compile(R"('(?:[stmd]|re|ve|ll)| ?(?:\p{L}+|\p{N}+|[^\s\p{L}\p{N}]+)|\s+(?!\S)|\s+)"));
  }
}

std::vector<Token> Tokenizer::encode(const std::string& text) const {
  const Text whole = Text::fromUTF8(text);
  if (const auto odd = std::ranges::mismatch(text, to_utf8(whole)).in1; odd != text.end()) {
    fail("the text is not UTF-8, at byte {}", odd - text.begin());
  }
  std::vector<Text> pieces;
  split(whole, *special_pattern_, pieces);
  std::vector<Token> tokens;
  for (const Text& piece : pieces) {
    const auto special = special_tokens_.find(to_utf8(piece));
    if (special == special_tokens_.end()) {
      encode_plain(piece, tokens);
    } else {
      tokens.push_back(special->second);
    }
  }
  return tokens;
}

void Tokenizer::encode_plain(Text text, std::vector<Token>& tokens) const {
  if (normalizes_) {
    UErrorCode status = U_ZERO_ERROR;
    const icu::Normalizer2* const nfc = icu::Normalizer2::getNFCInstance(status);
    check(status, "normalize the text");
    text = nfc->normalize(text, status);
  }
  std::vector<Text> words = {text};
  for (const Pattern& splitter : splitters_) {
    for (const Text& word : std::exchange(words, {})) split(word, *splitter, words);
  }
  for (const Text& word : words) {
    for (const Token token : encode_word(to_utf8(word))) tokens.push_back(token);
  }
}

std::vector<Token> Tokenizer::encode_word(const std::string& word) const {
  std::vector<Token> tokens;
  for (const char letter : word) {
    const auto byte = static_cast<unsigned char>(letter);
    if (!token_of_byte_[byte]) fail("the tokenizer has no token for the byte {:#04x}", byte);
    tokens.push_back(*token_of_byte_[byte]);
  }
  while (true) {
    const Merge* best = nullptr;
    auto place = tokens.end();
    for (auto left = tokens.begin(); tokens.end() - left > 1; ++left) {
      const auto merge = merges_.find({left[0], left[1]});
      if (merge != merges_.end() && (best == nullptr || merge->second.rank < best->rank)) {
        best = &merge->second;
        place = left;
      }
    }
    if (best == nullptr) return tokens;
    *tokens.erase(place) = best->result;
  }
}

std::string Tokenizer::decode(Token token) const {
  const auto found = bytes_of_.find(token);
  return found == bytes_of_.end() ? "" : found->second;  // a model may have spare ids
}

}  // namespace engine
