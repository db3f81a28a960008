#include "generate.hpp"

#include <algorithm>

#include "files.hpp"
#include "stopwatch.hpp"

namespace engine {
namespace {

/// Puts the prompt into the caches, but for its last token, whose logits are needed.
void start(const Model& model, const Generation& job, Caches& caches, GenerationReport& report) {
  const std::span<const Token> tokens = std::span(job.prompt).first(job.prompt.size() - 1);
  const std::vector<kvattn::CacheRef> layers(caches.begin(), caches.end());
  const std::string& file = job.prompt_file;
  kvattn::PromptInfo saved;
  if (!file.empty() && (job.read_only || std::filesystem::exists(file))) {
    saved = load_prompt(file, layers, 0, {.model = model.name(), .match = tokens});
  }
  report.loaded = saved.length;
  report.prefilled = std::ssize(tokens) - report.loaded;
  report.prompt_seconds = seconds_for(
      [&] { model.prefill(tokens.subspan(static_cast<std::size_t>(report.loaded)), caches); });
  const bool is_saved = std::ranges::mismatch(tokens, saved.tokens).in1 == tokens.end();
  if (!file.empty() && !job.read_only && !is_saved) {
    save_prompt(file, layers, 0, {.model = model.name(), .tokens = tokens});
  }
}

}  // namespace

GenerationReport generate(const Model& model, const Generation& job,
                          const std::function<void(Token, const Matrix& logits)>& take) {
  const ModelConfig& config = model.config();
  const Index length = std::ssize(job.prompt);
  if (length < 1 || length > config.longest_context) {
    fail("the prompt has {} tokens; the model takes 1 to {}", length, config.longest_context);
  }
  const Index steps = std::min(job.most_tokens, config.longest_context - length + 1);
  GenerationReport report{.cache_tokens = length - 1 + steps};
  Caches caches = model.new_caches(job.cache, report.cache_tokens);
  report.cache_bytes = bytes_of(caches);
  start(model, job, caches, report);

  Token token = job.prompt.back();
  do {
    Matrix logits;
    report.decode_seconds += seconds_for([&] {
      logits = model.logits(model.run({&token, 1}, caches));
      logits.col(0).maxCoeff(&token);
    });
    take(token, logits);
  } while (++report.generated < steps && std::ranges::count(config.end_tokens, token) == 0);
  return report;
}

}  // namespace engine
