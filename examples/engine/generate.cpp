#include "generate.hpp"

#include <algorithm>

#include "draft.hpp"
#include "files.hpp"
#include "stopwatch.hpp"

namespace engine {
namespace {

/// If `tokens` more do not fit, erases the older half of what follows the first 64 tokens. Those
/// stay because models attend to them heavily. It erases whole tiles of 64, so that no format
/// quantizes a token again.
void make_room(ModelCache& cache, Index tokens, GenerationReport& report) {
  if (cache.length(0) + tokens <= report.cache_tokens) return;
  const Index dropped = (cache.length(0) - 64) / 128 * 64;
  cache.erase(0, 64, 64 + dropped);
  report.dropped += dropped;
}

void prefill(const Model& model, std::span<const Token> tokens, ModelCache& cache,
             GenerationReport& report) {
  while (!tokens.empty()) {
    make_room(cache, 1, report);
    const auto room = static_cast<std::size_t>(report.cache_tokens - cache.length(0));
    const std::size_t count = std::min(room, tokens.size());
    model.prefill(tokens.first(count), cache, report.dropped);
    tokens = tokens.subspan(count);
  }
}

/// Runs a draft, and leaves in the cache only the path that greedy decoding would have taken.
/// Returns the logits after each token of that path.
Matrix verify(const Model& model, const Draft& draft, float sample_below, ModelCache& cache,
              GenerationReport& report) {
  make_room(cache, std::ssize(draft.tokens), report);
  const Index first = cache.length(0);
  const Feeding feeding{
      .dropped = report.dropped, .parents = draft.parents, .sample_below = sample_below};
  const Matrix logits = model.logits(model.run(draft.tokens, cache, feeding));
  std::vector<Index> path;
  for (Index node = 0; node >= 0;) {
    path.push_back(node);
    Token next = 0;
    logits.col(node).maxCoeff(&next);
    node = draft.child(node, next);
  }
  Matrix chosen = logits(Eigen::all, path);
  for (Index& node : path) node += first;
  cache.keep(0, first, path);
  return chosen;
}

}  // namespace

void start_prompt(const Model& model, const Generation& job, ModelCache& cache,
                  GenerationReport& report) {
  const std::span<const Token> tokens = std::span(job.prompt).first(job.prompt.size() - 1);
  const std::string& file = job.prompt_file;
  const std::uint64_t fingerprint = model.fingerprint();
  // A file of version 1 or 2 has no fingerprint, so only its name tells its weights.
  const std::string name = fmt::format("weights {:016x}", fingerprint);
  kvattn::PromptInfo saved;
  if (!file.empty() && (job.read_only || std::filesystem::exists(file))) {
    saved =
        load_prompt(file, cache, 0, {.model = name, .match = tokens, .fingerprint = fingerprint});
  }
  report.loaded = saved.length;
  report.prefilled = std::ssize(tokens) - report.loaded;
  report.prompt_seconds = seconds_for([&] {
    prefill(model, tokens.subspan(static_cast<std::size_t>(report.loaded)), cache, report);
  });
  const bool is_saved = std::ranges::mismatch(tokens, saved.tokens).in1 == tokens.end();
  if (!file.empty() && !job.read_only && !is_saved) {
    save_prompt(file, cache, 0, {.model = name, .tokens = tokens, .fingerprint = fingerprint});
  }
}

GenerationReport generate(const Model& model, const Generation& job,
                          const std::function<void(Token, const Matrix& logits)>& take) {
  const ModelConfig& config = model.config();
  const Index length = std::ssize(job.prompt);
  if (length < 1 || length > config.longest_context) {
    fail("the prompt has {} tokens; the model takes 1 to {}", length, config.longest_context);
  }
  const Index steps = std::min(job.most_tokens, config.longest_context - length + 1);
  GenerationReport report{.cache_tokens = std::min(job.context, length - 1 + steps + job.draft)};
  ModelCache cache = model.new_cache(job.cache, report.cache_tokens);
  report.cache_bytes = cache.bytes();
  start_prompt(model, job, cache, report);

  for (std::vector<Token> text = job.prompt; report.generated < steps;) {
    ++report.passes;
    Matrix logits;
    report.decode_seconds += seconds_for([&] {
      const Draft draft = draft_from_ngrams(text, {job.draft, steps - report.generated - 1});
      logits = verify(model, draft, job.sample_below, cache, report);
    });
    for (const auto& column : logits.colwise()) {
      column.maxCoeff(&text.emplace_back());
      take(text.back(), column);
      ++report.generated;
      if (std::ranges::count(config.end_tokens, text.back()) > 0) return report;
    }
  }
  return report;
}

}  // namespace engine
