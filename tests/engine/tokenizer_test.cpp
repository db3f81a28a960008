// Text files and a tiny vocabulary. The expected tokens are those of Hugging Face's tokenizers.
#include "engine/tokenizer.hpp"

#include "engine/text.hpp"
#include "expect_error.hpp"
#include "support/files.hpp"

namespace engine {
namespace {

using ::testing::ElementsAre;

class TinyTokenizer : public ::testing::Test {
 protected:
  /// `changes` is a JSON merge patch.
  Tokenizer load(const std::string& changes = "{}") const {
    Json json = Json::parse(R"({"normalizer": {"type": "NFC"}, "decoder": {"type": "ByteLevel"},
        "added_tokens": [{"id": 20, "content": "<a"}, {"id": 21, "content": "<a>"}],
        "pre_tokenizer": {"type": "ByteLevel", "add_prefix_space": false},
        "model": {"type": "BPE", "merges": ["b c", ["a", "b"], "c Ġ", "Ã ©", "a a", "aa aa"],
            "vocab": {"a": 0, "b": 1, "c": 2, "Ġ": 3, "ab": 4, "bc": 5, "cĠ": 6, "Ã": 7, "©": 8,
                      "Ã©": 9, "aa": 10, "aaaa": 11, "?": 12}}})");
    json.merge_patch(Json::parse(changes));
    kvattn::tests::write_file(folder / "tokenizer.json", json.dump());
    return Tokenizer(folder / "tokenizer.json");
  }

  kvattn::tests::Folder folder;
};

TEST_F(TinyTokenizer, MergesByRankWithinWords) {
  const char* const by_spaces =
      R"({"pre_tokenizer": {"type": "Split", "behavior": "Isolated", "pattern": {"Regex": " "}}})";
  for (const char* changes : {"{}", by_spaces}) {
    const Tokenizer tokenizer = load(changes);
    EXPECT_THAT(tokenizer.encode("abc ab<a>c e\u0301<a"), ElementsAre(0, 5, 3, 4, 21, 2, 3, 9, 20));
    EXPECT_THAT(tokenizer.encode("aaaaaaa"), ElementsAre(11, 10, 0));
    EXPECT_EQ(tokenizer.decode(3) + tokenizer.decode(9) + tokenizer.decode(21), " é<a>");
  }
  EXPECT_THAT(load(R"({"model": {"merges": ["b c", "a b", "b c"]}})").encode("abc"),
              ElementsAre(4, 2));
}

TEST_F(TinyTokenizer, AByteWithNoTokenIsLeftOutOrUnknown) {
  EXPECT_THAT(load().encode("addb\x04"), ElementsAre(4));
  EXPECT_THAT(load().encode("\x04"), ElementsAre());
  EXPECT_THAT(load(R"({"model": {"unk_token": "?"}})").encode("addb"), ElementsAre(0, 12, 12, 1));
  EXPECT_THAT(load(R"({"model": {"unk_token": "?", "fuse_unk": true}})").encode("addbd"),
              ElementsAre(0, 12, 1, 12));
}

TEST_F(TinyTokenizer, AddedTokensAreFoundBeforeOrAfterNormalizing) {
  const Tokenizer tokenizer = load(R"({"added_tokens": [{"id": 13, "content": "c\\E"},
      {"id": 14, "content": "éc", "normalized": true}]})");
  EXPECT_THAT(tokenizer.encode("e\u0301c e\u0301c\\E"), ElementsAre(14, 3, 9, 13));
}

TEST_F(TinyTokenizer, TakesAWordOrABlankOfAnyLength) {
  const Tokenizer tokenizer = load();
  constexpr std::size_t length = 1 << 20;
  EXPECT_TRUE(tokenizer.encode(std::string(length, 'a')) == std::vector<Token>(length / 4, 11));
  EXPECT_TRUE(tokenizer.encode(std::string(length, ' ')) == std::vector<Token>(length, 3));
}

TEST_F(TinyTokenizer, RefusesToNormalizeEndlessMarks) {
  std::string text = "?";  // which no mark joins
  for (int i = 0; i < 500; ++i) text += "\u0301\u0323";
  EXPECT_THAT(load().encode(text + "a\u20d0"), ElementsAre(12, 0));
  expect_error("1000 combining marks", [&] { load().encode(text + "\u0301"); });
}

TEST_F(TinyTokenizer, WhatTheEngineLacksIsRefusedByName) {
  const std::pair<const char*, const char*> cases[] = {
      {R"({"model": {"type": "Unigram"}})", "Unigram"},
      {R"({"model": {"dropout": 0.1}})", "dropout"},
      {R"({"model": {"ignore_merges": true}})", "ignore_merges"},
      {R"({"model": {"byte_fallback": true}})", "byte_fallback"},
      {R"({"model": {"end_of_word_suffix": "</w>"}})", "end_of_word_suffix"},
      {R"({"model": {"continuing_subword_prefix": "##"}})", "continuing_subword_prefix"},
      {R"({"model": {"unk_token": "none"}})", "unk_token"},
      {R"({"normalizer": {"type": "NFKC"}})", "normalizer"},
      {R"({"decoder": null})", "decoder"},
      {R"({"post_processor": {"type": "BertProcessing"}})", "post_processor"},
      {R"({"pre_tokenizer": {"add_prefix_space": true}})", "add_prefix_space"},
      {R"({"pre_tokenizer": {"type": "Sequence", "pretokenizers": [
           {"type": "ByteLevel", "add_prefix_space": false}, {"type": "Digits"}]}})",
       "after ByteLevel"},
      {R"({"added_tokens": [{"id": 20, "content": "<", "lstrip": true}]})", "lstrip"},
      {R"({"added_tokens": [{"id": 20, "content": "<", "rstrip": true}]})", "rstrip"},
      {R"({"added_tokens": [{"id": 20, "content": "<", "single_word": true}]})", "single_word"}};
  for (const auto& one : cases) expect_error(one.second, [&] { load(one.first); });
  expect_error("not UTF-8, at byte 1", [&] { load().encode("a\xff"); });
}

TEST(TextFile, IsUtf8AndLosesOnlyItsByteOrderMark) {
  const kvattn::tests::Folder folder;
  const auto read = [&](const std::string& bytes) {
    kvattn::tests::write_file(folder / "a.txt", bytes);
    return read_text(folder / "a.txt");
  };
  const std::string texts[] = {"", "é\r\nno line end", {"\x04\0\x1a\n", 4}, "a\uFEFF\uFFFD"};
  for (const std::string& text : texts) {
    EXPECT_EQ(read(text), text);
    EXPECT_EQ(read("\uFEFF" + text), text);
  }
  expect_error("a.txt: the text is not UTF-8, at byte 0", [&] { read({"\xff\xfeH\0i\0", 6}); });
  expect_error("at byte 8 (line 2)", [&] { read("\uFEFFa\ncaf\xe9 noir"); });
  expect_error("not UTF-8", [&] { read("cut short \xef\xbf"); });
  expect_error("not UTF-8", [&] { read("a surrogate \xed\xa0\x80"); });
}

}  // namespace
}  // namespace engine
