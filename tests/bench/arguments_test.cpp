#include "tune/arguments.hpp"

#include "support.hpp"
#include "tune/choices.hpp"
#include "tune/report.hpp"

namespace kvattn::bench {
namespace {

Settings parse(const std::string& line) { return job_for(line).searches.front(); }

std::string formats_in(const std::string& line) {
  std::string names;
  for (const FormatPair& pair : parse(line).formats) {
    names += format_name(pair) + " ";
  }
  return names;
}

std::string layouts_in(const std::string& line) {
  std::string names;
  for (const Layout& layout : parse(line).layouts) names += detail::to_text(layout) + " ";
  return names;
}

TEST(Arguments, DefaultToLlama3InAllLayouts) {
  EXPECT_EQ(describe_workload(parse("").workload),
            "llama3-8b: 32 query / 8 KV heads of 128, 1 sequence of 32768 tokens, cold memory");
  EXPECT_EQ(formats_in(""), "f16 u8:channel/u8:32 u8:channel/u4:32 ");
  EXPECT_EQ(parse("").layouts.size(), 25);
}

TEST(Arguments, ShapeFlagsStandAloneOrOverrideAModel) {
  EXPECT_EQ(
      describe_workload(
          parse("--heads 12 --kv-heads 4 --head-dim 96 --value-dim 64 --hot").workload),
      "custom: 12 query / 4 KV heads of 96 (values 64), 1 sequence of 8192 tokens, hot memory");
  EXPECT_EQ(describe_workload(parse("--model whisper-self --tokens 2k --batch 3 --cold").workload),
            "whisper-self: 6 query / 6 KV heads of 64, 3 sequences of 2048 tokens, cold memory");
  EXPECT_EQ(parse("--threads 5").threads, 5);
}

TEST(Arguments, DefaultGroupsFitTheHead) {
  EXPECT_EQ(formats_in("--heads 1 --head-dim 80"), "f16 u8:channel/u8:16 u8:channel/u4:16 ");
  EXPECT_EQ(formats_in("--heads 1 --head-dim 7"), "f16 u8:channel/u8:head ");
}

TEST(Arguments, GiveKeysByTokenOnlyIfTheyAreNamed) {
  EXPECT_EQ(formats_in("--formats q8_0 int4"), "u8:channel/s8:32 u8:channel/s4:32 ");
  EXPECT_EQ(formats_in("--formats u8:32 s4/s4"), "u8:32 s4:32 ");
  EXPECT_EQ(formats_in("--mla --heads 4 --head-dim 64"), "f16 u8:32 ");
  EXPECT_EQ(formats_in("--mla --heads 4 --head-dim 64 --formats u8"), "u8:32 ");
}

TEST(Arguments, TakeCountsAsPeopleWriteThem) {
  const std::pair<std::string, Index> counts[] = {
      {"1M", 1 << 20},        {"1m", 1 << 20},  {"0.5M", 1 << 19},
      {"128Ki", 1 << 17},     {"1.5k", 1536},   {"32,768", 32768},
      {"1_000_000", 1000000}, {"4096.0", 4096}, {"010", 10}};
  for (const auto& [text, count] : counts) {
    EXPECT_EQ(parse("--tokens " + text).workload.tokens, count) << text;
  }
  for (const std::string text : {"32.768", "1.000", "1,5k", "0,500", "1.1k", "k", "1MB"}) {
    EXPECT_THAT([&] { parse("--tokens " + text); }, refuses("must be a whole number")) << text;
  }
  EXPECT_EQ(parse("--model Llama2-7B").workload.name, "llama2-7b");
}

TEST(Arguments, TakeFormatsAndLayoutsAsPeopleWriteThem) {
  EXPECT_EQ(formats_in("--formats FP16,f16 U8<64> int8 u8/u4:head"),
            "f16 u8:64 u8:channel/s8:32 u8:32/u4:head ");
  EXPECT_EQ(formats_in("--formats u4:channel U8<ByChannel>/u4"),
            "u4:channel/u4:32 u8:channel/u4:32 ");
  EXPECT_EQ(formats_in("--formats Compact4 u8/compact3"), "compact4 u8:32/compact3 ");
  EXPECT_EQ(layouts_in("--layouts 1,2,0,3 Tiled,0231 1203"), "tiled 0,2,3,1 1,2,0,3 ");
}

TEST(Arguments, NameTheCauseOfEachMistake) {
  const std::pair<const char*, const char*> mistakes[] = {
      {"--modle x", "--modle"},
      {"--model gpt9", "one of: falcon-40b"},
      {"--model prefill --config x", "excludes"},
      {"--heads 8", "--head-dim is missing"},
      {"--heads 8 --kv-heads 3 --head-dim 8", "no multiple of the 3 KV heads"},
      {"--tokens 0", "--tokens is '0'"},
      {"--tokens 1e3", "--tokens is '1e3'"},
      {"--batch 99999999999999999999", "--batch is"},
      {"--tokens 100 --capacity 99", "at least the 100 tokens"},
      {"--max-error nan", "--max-error"},
      {"--window -1", "--window is '-1'"},
      {"--layers 10001", "from 1 to 10000"},
      {"--mla --heads 4 --head-dim 64 --value-dim 96", "at most the keys' 64"},
      {"--mla --heads 4 --head-dim 64 --formats u8/u4", "share one format"},
      {"--mla --heads 4 --head-dim 64 --layouts tiled", "an order that ends in 3"},
      {"--describe --svg x", "excludes"},
      {"--formats compact4:32", "has a group size"},
      {"--heads 8 --head-dim 64 --mla --formats compact3", "compact3 keys cannot serve as values"},
      {"--formats fp8", "the precisions are f32"},
      {"--formats f16:32", "only u8, s8, u4 and s4"},
      {"--formats u8:0", "positive number"},
      {"--formats u8:48", "must divide their head size, 128"},
      {"--formats u4:1", "must be even"},
      {"--layouts 0,1,2,2", "there is no layout '0,1,2,2'"}};
  for (const auto& mistake : mistakes) {
    EXPECT_THAT([&] { parse(mistake.first); }, refuses(mistake.second)) << mistake.first;
  }
}

}  // namespace
}  // namespace kvattn::bench
