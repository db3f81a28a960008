// Loading a model and generating text, on the tiny model.
#include "tiny_model.hpp"

#include "engine/draft.hpp"
#include "expect_error.hpp"

namespace engine {
namespace {

TEST_F(TinyModel, ASecondRunFromAPromptFileIsTheSameAndComputesNoPrompt) {
  const Model model = load();
  for (const char* cache : {"kv_cache_precision=f16", "kv_cache_precision=u4", by_channel}) {
    const Generation job{text, 8, CacheConfig::parse(cache), folder / cache};
    const auto [first, first_logits] = run(model, job);
    const auto [second, second_logits] = run(model, job);
    EXPECT_EQ(first.prefilled, 128);
    EXPECT_EQ(second.prefilled, 0);
    EXPECT_EQ(second.loaded, 128);
    EXPECT_EQ(second_logits, first_logits);
  }
}

TEST_F(TinyModel, AShorterPromptLeavesALongerOnesFile) {
  const Model model = load({{"max_position_embeddings", 1000}});
  Generation job{random_text(300), 1, CacheConfig::parse(by_channel), folder / "a.kv"};
  run(model, job);
  const std::string saved = read_file(job.prompt_file);
  job.prompt.resize(30);  // before the tail, so that it must be computed again
  EXPECT_EQ(run(model, job).first.prefilled, 29);
  EXPECT_TRUE(read_file(job.prompt_file) == saved);
}

TEST_F(TinyModel, APromptFileChangesOnlyWhenItMay) {
  const Model model = load();
  Generation job{text, 1, {}, folder / "a.kv", true};
  expect_error("a.kv", [&] { run(model, job); });
  job.read_only = false;
  run(model, job);
  const std::string saved = read_file(job.prompt_file);

  Generation other = job;
  other.prompt[100] = (other.prompt[100] + 1) % 50;
  other.read_only = true;
  EXPECT_EQ(run(model, other).first.loaded, 100);
  write_file(folder / "model.safetensors", random_safetensors(2));
  expect_error("model", [&] { run(load(), job); });
  job.cache = CacheConfig::parse(by_channel);
  expect_error("u4:channel", [&] { run(model, job); });
  EXPECT_TRUE(read_file(job.prompt_file) == saved);

  other.read_only = false;
  run(model, other);
  EXPECT_EQ(run(model, other).first.loaded, 128);
}

TEST_F(TinyModel, APromptFileHasTheFingerprintOfTheWeights) {
  const Model model = load();
  const Generation job{text, 1, {}, folder / "a.kv"};
  run(model, job);
  ModelCache cache = model.new_cache(job.cache, 128);
  EXPECT_EQ(load_prompt(job.prompt_file, cache, 0).fingerprint, model.fingerprint());
  write_file(folder / "model.safetensors", random_safetensors(2));
  EXPECT_NE(load().fingerprint(), model.fingerprint());
}

/// Engines up to version 0.2 saved a `DenseCache` for each layer.
TEST_F(TinyModel, LoadsAPromptFileOfDenseCaches) {
  const Model model = load();
  const std::span<const Token> tokens = std::span(text).first(128);
  ModelCache exact = model.new_cache({.kv_cache_precision = kvattn::Precision::f32}, 128);
  model.prefill(tokens, exact);
  std::vector<float> keys(std::size_t{128} * 16);
  std::vector<float> values(keys.size());
  const auto rows = [](std::vector<float>& x) { return kvattn::rows(x.data(), 128, 1, 16); };
  for (const char* formats : {"f32", "f16", "u8", "compact4", by_channel}) {
    SCOPED_TRACE(formats);
    const Generation job{text, 1, CacheConfig::parse(formats), folder / "a.kv", true};
    std::vector<kvattn::AnyDenseCache> dense;
    for (Index layer = 0; layer < exact.layers(); ++layer) {
      exact.read(layer, 0, 0, rows(keys), rows(values));
      dense.push_back(make_dense_cache(job.cache, model.cache_shape(), {.capacity = 200}));
      dense.back().append(0, rows(keys), rows(values));
    }
    const std::string name = fmt::format("weights {:016x}", model.fingerprint());
    save_prompt(job.prompt_file, std::vector<kvattn::CacheRef>(dense.begin(), dense.end()), 0,
                {.model = name, .tokens = tokens, .fingerprint = model.fingerprint()});
    const auto [report, logits] = run(model, job);
    EXPECT_EQ(report.loaded, 128);
    const Matrix best =
        run(model, {text, 1, {.kv_cache_precision = kvattn::Precision::f32}}).second;
    const Matrix fresh = run(model, {text, 1, job.cache}).second;
    EXPECT_LE((logits - best).norm(), 1.5 * (fresh - best).norm() + 1e-3);
  }
}

TEST_F(TinyModel, StopsAtAnEndTokenOrTheLongestContext) {
  EXPECT_EQ(run(load(), {text, 1000}).first.generated, 72);
  Token first = 0;
  run(load(), {text, 1}).second.col(0).maxCoeff(&first);
  EXPECT_EQ(run(load({{"eos_token_id", {99, first}}}), {text, 1000}).first.generated, 1);
  expect_error("takes 1 to 200", [&] { run(load(), {}); });
}

TEST_F(TinyModel, DraftsChangeNoLogit) {
  const Model model = load();
  Generation job{text, 1000, {.kv_cache_precision = kvattn::Precision::f32}};
  const auto [plain, expected] = run(model, job);
  for (const Index draft : {1, 63}) {
    job.draft = draft;
    const auto [report, logits] = run(model, job);
    ASSERT_EQ(report.generated, plain.generated);
    EXPECT_LT(report.passes, plain.passes);
    EXPECT_LT((logits - expected).cwiseAbs().maxCoeff(), 1e-4);
  }
}

TEST(Drafts, BranchWhereEarlierMatchesDiffer) {
  const std::vector<Token> text = {1, 2, 3, 4, 9, 1, 2, 3, 5, 8, 1, 2};
  const Draft draft = draft_from_ngrams(text, {.guesses = 4, .depth = 3});
  EXPECT_EQ(draft.tokens, std::vector<Token>({2, 3, 5, 8, 4}));
  EXPECT_EQ(draft.parents, std::vector<Index>({-1, 0, 1, 2, 1}));
  EXPECT_EQ(draft_from_ngrams(std::span(text).first(1), {9, 9}).tokens.size(), 1);
}

/// With one layer, a key depends on its token and position alone. So the tokens that were dropped
/// must leave no trace, and their number must.
TEST_F(TinyModel, ALongTextDropsItsMiddleAndGoesOnCounting) {
  const Model model = load({{"max_position_embeddings", 1000}, {"num_hidden_layers", 1}});
  Generation job{
      .prompt = {}, .most_tokens = 1, .cache = {.kv_cache_precision = kvattn::Precision::f32}};
  while (job.prompt.size() < 300) job.prompt.push_back(text[job.prompt.size() % text.size()]);
  job.context = 256;
  const auto [report, logits] = run(model, job);
  EXPECT_EQ(report.dropped, 64);
  EXPECT_EQ(report.cache_tokens, 256);
  ModelCache cache = model.new_cache(job.cache, 256);
  model.run(std::span(job.prompt).first(64), cache);
  const Matrix states = model.run(std::span(job.prompt).subspan(128), cache, {.dropped = 64});
  EXPECT_LT((logits - model.logits(states.rightCols(1))).cwiseAbs().maxCoeff(), 1e-4);
  job.most_tokens = 400;
  job.draft = 63;
  EXPECT_EQ(run(model, job).first.generated, 400);
}

/// With one layer, the tokens that stay can be given to a fresh cache for comparison.
TEST_F(TinyModel, DraftsAndDroppedTokensLeaveEveryFormatAsExactAsAFreshCache) {
  const Model model = load({{"max_position_embeddings", 1000}, {"num_hidden_layers", 1}});
  const auto check = [&](const Generation& job) {
    std::vector<Token> tokens = job.prompt;
    Matrix logits;
    const GenerationReport report = generate(model, job, [&](Token token, const Matrix& x) {
      tokens.push_back(token);
      logits = x;
    });
    ASSERT_EQ(report.generated, job.most_tokens);
    EXPECT_GE(report.dropped, 512);
    EXPECT_EQ(report.passes<report.generated, job.draft> 0);
    tokens.pop_back();
    const auto fresh = [&](const CacheConfig& config) {
      ModelCache cache = model.new_cache(config, job.context);
      model.run(std::span(tokens).first(64), cache);
      const auto rest = std::span(tokens).subspan(static_cast<std::size_t>(64 + report.dropped));
      return model.logits(model.run(rest, cache, {.dropped = report.dropped}).rightCols(1));
    };
    const Matrix exact = fresh({.kv_cache_precision = kvattn::Precision::f32});
    EXPECT_LE((logits - exact).norm(), 1.5 * (fresh(job.cache) - exact).norm() + 1e-3);
  };
  for (const char* formats : {"f32", "f16", "bf16", "u8", "s8", "u4", "s4", "compact4", "compact3",
                              "key_cache_precision=u8", "key_cache_precision=s4", by_channel}) {
    for (const auto& [draft, context] : {std::pair<Index, Index>{0, 256}, {5, 300}, {63, 256}}) {
      SCOPED_TRACE(fmt::format("{}, draft {}, context {}", formats, draft, context));
      check({text, 700, CacheConfig::parse(formats), "", false, draft, context});
    }
  }
}

/// The cache also holds ids, checkpoints and the drafts that were rejected.
TEST_F(TinyModel, TheBudgetLastsThroughALongText) {
  const Model model = load({{"max_position_embeddings", 10000}, {"num_hidden_layers", 1}});
  for (const char* formats : {"f16", "compact4"}) {
    for (const Index context : {256, 10000}) {
      const Generation job{text, 5000, CacheConfig::parse(formats), "", false, 4, context};
      EXPECT_EQ(run(model, job).first.generated, 5000);
    }
  }
}

TEST_F(TinyModel, RefusesAModelThatItWouldRunWrongly) {
  const std::pair<const char*, const char*> mistakes[] = {
      {R"({"model_type": "gpt2"})", "not llama or qwen2"},
      {R"({"rope_scaling": {"type": "linear"}})", "linear"},
      {R"({"rope_parameters": {"rope_type": "yarn"}})", "yarn"},
      {R"({"hidden_size": -1})", "hidden_size"},
      {R"({"head_dim": 15})", "head_dim"},
      {R"({"vocab_size": 51})", "config.json implies"},
      {R"({"tie_word_embeddings": false})", "lacks the tensor lm_head"}};
  for (const auto& mistake : mistakes) {
    expect_error(mistake.second, [&] { load(Json::parse(mistake.first)); });
  }
  const std::string whole = random_safetensors(1);
  write_file(folder / "old.safetensors", whole);
  expect_error("old.safetensors", [&] { load(); });
  std::filesystem::remove(folder / "old.safetensors");
  for (const std::size_t size : {std::size_t{0}, std::size_t{100}, whole.size() - 1}) {
    write_file(folder / "model.safetensors", whole.substr(0, size));
    expect_error("cut short", [&] { load(); });
  }
}

TEST_F(TinyModel, ABiasCountsOnlyWhereTheSettingsHaveOne) {
  const auto logits = [&](const Json& changes) { return run(load(changes), {text, 1}).second; };
  const Json llama = {{"model_type", "llama"}};
  const Json attention = {{"model_type", "llama"}, {"attention_bias", true}};
  const Json mlp = {{"model_type", "llama"}, {"mlp_bias", true}};
  const Matrix as_qwen = logits(Json::object());
  const Matrix as_llama = logits(llama);
  EXPECT_NE(as_llama, as_qwen);
  EXPECT_EQ(logits(attention), as_qwen);

  write_file(folder / "more.safetensors",
             random_safetensors(3, {{"model.layers.0.self_attn.o_proj.bias", {32}},
                                    {"model.layers.1.mlp.down_proj.bias", {32}}}));
  EXPECT_EQ(logits({{"attention_bias", true}, {"mlp_bias", true}}), as_qwen);
  EXPECT_EQ(logits(llama), as_llama);
  EXPECT_NE(logits(attention), as_qwen);
  EXPECT_NE(logits(mlp), as_llama);
}

TEST_F(TinyModel, AStoredHeadWinsOverTying) {
  const Model tied = load();
  write_file(folder / "head.safetensors", random_safetensors(3, {{"lm_head.weight", {50, 32}}}));
  const Matrix logits = run(load(), {text, 1}).second;
  EXPECT_EQ(logits, run(load({{"tie_word_embeddings", false}}), {text, 1}).second);
  EXPECT_NE(logits, run(tied, {text, 1}).second);
  EXPECT_EQ(load().fingerprint(), tied.fingerprint());  // the keys and values are the same
}

}  // namespace
}  // namespace engine
