#include "byte_pairs.hpp"

#include <queue>

#include "settings.hpp"
#include "text.hpp"

namespace engine {
namespace {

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

}  // namespace

BytePairs::BytePairs(const Json& model) : fuses_unknown_(setting(model, "fuse_unk", false)) {
  require(model, "type", {"BPE"});
  require(model, "dropout", {0});
  require(model, "ignore_merges", {false});
  require(model, "byte_fallback", {false});
  require_unset(model, {"continuing_subword_prefix", "end_of_word_suffix"});
  const Json& vocabulary = model.at("vocab");
  read_vocabulary(vocabulary);
  read_merges(model.at("merges"), vocabulary);
  const auto unknown = setting<std::string>(model, "unk_token", "");
  if (!unknown.empty()) {
    unknown_ = reading("unk_token", [&] { return vocabulary.at(unknown).get<Token>(); });
  }
}

void BytePairs::read_vocabulary(const Json& vocabulary) {
  const std::map<char16_t, char> spellings = byte_spellings();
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
}

void BytePairs::read_merges(const Json& merges, const Json& vocabulary) {
  for (std::size_t rank = 0; const Json& merge : merges) {
    // Older files have "a b", and newer ones ["a", "b"].
    const std::string first = merge.is_array() ? merge.at(0) : merge;
    const std::string left = first.substr(0, first.find(' '));
    const std::string right =
        merge.is_array() ? merge.at(1).get<std::string>() : first.substr(left.size() + 1);
    merges_[{vocabulary.at(left), vocabulary.at(right)}] = {rank++, vocabulary.at(left + right)};
  }
}

/// As in transformers, a byte with no token is left out, unless there is an `unk_token`.
std::vector<Token> BytePairs::tokens_of_bytes(const std::string& word) const {
  std::vector<Token> tokens;
  bool follows_unknown = false;
  for (const char byte : word) {
    const std::optional<Token> token = token_of_byte_[static_cast<unsigned char>(byte)];
    if (token) {
      tokens.push_back(*token);
    } else if (unknown_ && !(fuses_unknown_ && follows_unknown)) {
      tokens.push_back(*unknown_);
    }
    follows_unknown = !token;
  }
  return tokens;
}

std::vector<Token> BytePairs::encode(const std::string& word) const {
  // A linked list over `tokens`. A merge keeps its left place, and marks the right one as gone.
  constexpr Token gone = -1;
  std::vector<Token> tokens = tokens_of_bytes(word);
  const std::size_t end = tokens.size();
  std::vector<std::size_t> previous(end + 1, end);
  std::vector<std::size_t> next(end + 1, end);
  const auto link = [&](std::size_t left, std::size_t right) {
    next[left] = right;
    previous[right] = left;
  };
  const auto merge_at = [&](std::size_t left) {
    return left == end || next[left] == end ? merges_.end()
                                            : merges_.find({tokens[left], tokens[next[left]]});
  };
  using Candidate = std::pair<std::size_t, std::size_t>;  // a rank, and the left place
  std::priority_queue<Candidate, std::vector<Candidate>, std::greater<>> queue;
  const auto offer = [&](std::size_t left) {
    if (const auto merge = merge_at(left); merge != merges_.end()) {
      queue.emplace(merge->second.rank, left);
    }
  };

  for (std::size_t left = 0; left < end; ++left) {
    link(left, left + 1);
    offer(left);
  }
  while (!queue.empty()) {
    const auto [rank, left] = queue.top();
    queue.pop();
    const auto merge = merge_at(left);
    if (merge == merges_.end() || merge->second.rank != rank) continue;  // the pair has changed
    tokens[left] = merge->second.result;
    tokens[next[left]] = gone;
    link(left, next[next[left]]);
    offer(previous[left]);
    offer(left);
  }
  std::erase(tokens, gone);
  return tokens;
}

std::string BytePairs::decode(Token token) const {
  const auto found = bytes_of_.find(token);
  return found == bytes_of_.end() ? "" : found->second;
}

}  // namespace engine
