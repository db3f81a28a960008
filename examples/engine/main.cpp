// kvattn-engine: runs what the flags ask for, and prints the results. See docs/engine.md.
#include <omp.h>

#include <algorithm>
#include <cstdio>

#include "census.hpp"
#include "files.hpp"
#include "flags.hpp"
#include "generate.hpp"
#include "measure.hpp"
#include "sampling.hpp"
#include "text.hpp"
#include "tokenizer.hpp"

namespace engine {
namespace {

double mebibytes(Index bytes) { return static_cast<double>(bytes) / (1 << 20); }

/// "40 tokens at 12.3 a second"
std::string rate(Index tokens, double seconds) {
  if (tokens == 0) return "0 tokens";
  return fmt::format("{} tokens at {:.1f} a second", tokens, static_cast<double>(tokens) / seconds);
}

class Program {
 public:
  explicit Program(const Flags& flags)
      : flags_(flags),
        caches_(parse_caches(flags.caches)),
        shares_(checked_shares(flags.shares)),
        model_(flags.model, flags.relaxed ? kvattn::Arithmetic::relaxed : kvattn::Arithmetic::fast),
        tokenizer_(Path(flags.model) / "tokenizer.json") {}

  void print_text() const {
    if (caches_.size() > 1) {
      fail("only --quality, --speed and --sampling take more than one --cache");
    }
    if (shares_.size() > 1) fail("only --sampling takes more than one --sample-below");
    std::string text = flags_.prompt_from.empty() ? flags_.prompt : read_text(flags_.prompt_from);
    if (flags_.chat) text = "<|im_start|>user\n" + text + "<|im_end|>\n<|im_start|>assistant\n";
    const Generation job{tokenizer_.encode(text),
                         flags_.tokens.value_or(64),
                         caches_[0],
                         flags_.prompt_cache,
                         flags_.prompt_cache_ro,
                         flags_.draft,
                         flags_.context,
                         shares_[0]};
    std::ofstream dump;
    const GenerationReport report = generate(model_, job, [&](Token token, const Matrix& logits) {
      if (std::ranges::count(model_.config().end_tokens, token) == 0) {
        fmt::print("{}", tokenizer_.decode(token));
        std::fflush(stdout);
      }
      if (flags_.logits.empty()) return;
      if (!dump.is_open() && !exists(Path(flags_.logits))) {
        dump.open(flags_.logits, std::ios::binary);
      }
      dump.write(reinterpret_cast<const char*>(logits.data()), 4 * logits.size()).flush();
      if (!dump) fail("cannot write {}", flags_.logits);
    });
    fmt::print("\n");
    std::fflush(stdout);
    fmt::print(stderr, "\nloaded:  {} tokens\nprefill: {}\ndecode:  {}\n", report.loaded,
               rate(report.prefilled, report.prompt_seconds),
               rate(report.generated, report.decode_seconds));
    if (flags_.draft > 0) fmt::print(stderr, "passes:  {}\n", report.passes);
    if (report.dropped > 0) fmt::print(stderr, "dropped: {} tokens\n", report.dropped);
    fmt::print(stderr, "cache:   {:.1f} MiB for {} tokens; {}\n", mebibytes(report.cache_bytes),
               report.cache_tokens, describe(job.cache));
  }

  void print_quality() const {
    const Index window = std::min(flags_.window, model_.config().longest_context);
    // One more, for the last to predict.
    const std::vector<Token> text = first_tokens(flags_.quality, flags_.tokens.value_or(8192) + 1);
    const std::vector<Quality> results =
        measure_quality(model_, text, window, caches_, flags_.chunk);
    fmt::print("{} tokens, in windows of {}\n", text.size() - 1, window);
    print_scores(results, &Quality::all);
    if (results[0].late.positions > 0) {
      fmt::print("\nThe {} of them that llama-perplexity scores, in each window's second half\n",
                 results[0].late.positions);
      print_scores(results, &Quality::late);
    }
    print_recall(std::span(text).first(std::min(text.size(), static_cast<std::size_t>(window))));
  }

  void print_speed() const {
    const Index most = std::min(flags_.tokens.value_or(8192), model_.config().longest_context);
    const std::vector<Token> text = first_tokens(flags_.speed, most);
    const std::vector<Speed> results = measure_speed(model_, text, caches_);
    fmt::print("The last {} of {} tokens, on {} threads\n\ntokens/s       MiB  cache\n",
               timed_steps, text.size(), flags_.threads);
    for (const Speed& result : results) {
      fmt::print("{:8.1f}  {:8.1f}  {}\n", result.tokens_per_second, mebibytes(result.cache_bytes),
                 describe(result.cache));
    }
  }

  void print_sampling() const {
    const SamplingTrial trial(model_, sampling_task());
    fmt::print("The last {} of {} tokens, on {} threads\n", trial.steps(), trial.length(),
               flags_.threads);
    for (const kvattn::CacheConfig& cache : caches_) {
      fmt::print("\n{}\n", describe(cache));
      print_results(trial.measure(cache, shares_));
    }
  }

 private:
  static std::vector<float> checked_shares(const std::vector<float>& shares) {
    for (const float share : shares) {
      if (!(share >= 0 && share <= 1)) fail("--sample-below is {}; it must be from 0 to 1", share);
    }
    return shares.empty() ? std::vector{0.0F} : shares;
  }

  static std::vector<kvattn::CacheConfig> parse_caches(const std::vector<std::string>& texts) {
    std::vector<kvattn::CacheConfig> caches(std::max<std::size_t>(1, texts.size()));
    std::ranges::transform(texts, caches.begin(), kvattn::CacheConfig::parse);
    return caches;
  }

  void print_scores(const std::vector<Quality>& results, Scores Quality::*part) const {
    fmt::print("\n bits  perplexity    change         KL  same top  cache\n");
    for (const Quality& result : results) {
      const Scores& scores = result.*part;
      fmt::print("{:5.2f}  {:10.4f}  {:+7.3f}%  {:9.3e}  {:7.2f}%  {}\n", result.bits,
                 scores.perplexity(),
                 100 * (scores.perplexity() / (results[0].*part).perplexity() - 1),
                 scores.mean_divergence(), 100 * scores.agreement(), describe(result.cache));
    }
  }

  void print_recall(std::span<const Token> text) const {
    const Haystack haystack =
        plant_needles(text, [&](const std::string& line) { return tokenizer_.encode(line); });
    const std::size_t needles = haystack.answers.size();
    if (needles == 0) {
      fmt::print("\nNeedles need a text and a window of {} tokens or more\n", shortest_haystack);
      return;
    }
    const std::vector<Recall> results = measure_recall(model_, haystack, caches_, flags_.chunk);
    fmt::print("\n{} needles, planted early in {} tokens and asked for at their end\n\n", needles,
               text.size());
    fmt::print("recalled    share         KL  cache\n");
    for (const Recall& result : results) {
      fmt::print("{:8}  {:6.1f}%  {:9.3e}  {}\n", result.recalled,
                 100 * static_cast<double>(result.recalled) / static_cast<double>(needles),
                 result.answers.mean_divergence(), describe(result.cache));
    }
  }

  SamplingTask sampling_task() const {
    const Index most = std::min(flags_.tokens.value_or(8192), model_.config().longest_context);
    SamplingTask task{.text = {first_tokens(flags_.sampling, most), {}},
                      .steps = flags_.steps,
                      .generates = flags_.task == "generation",
                      .prompt_file = flags_.prompt_cache,
                      .read_only = flags_.prompt_cache_ro};
    if (flags_.task == "text" || task.generates) return task;
    const std::vector<Token>& text = task.text.tokens;
    if (std::ssize(text) < shortest_haystack) {
      fail("the text has {} tokens; this task needs {}", text.size(), shortest_haystack);
    }
    const Encode encode = [&](const std::string& line) { return tokenizer_.encode(line); };
    task.text = flags_.task == "needles" ? plant_needles(text, encode)
                                         : list_words(std::ssize(text), encode);
    return task;
  }

  static void print_results(const std::vector<Sampled>& results) {
    fmt::print(
        "   share  attention ms  speed         KL    error  same top  right  lost  KL by fifths\n");
    for (const Sampled& result : results) {
      fmt::print("{:8}  {:12.3f}  {:5.2f}  {:9.3e}  {:7.1e}  {:7.2f}%  {:5}  {:4} ", result.share,
                 1e3 * result.seconds, result.speed, result.all.mean_divergence(), result.error,
                 100 * result.all.agreement(), result.right, result.lost);
      for (const Scores& part : result.fifths) fmt::print(" {:7.1e}", part.mean_divergence());
      fmt::print("\n");
    }
  }

  /// What a configuration comes to, which may not be what was meant.
  std::string describe(const kvattn::CacheConfig& cache) const {
    return cache.resolve(model_.cache_shape()).to_string();
  }

  std::vector<Token> first_tokens(const Path& file, Index most) const {
    std::vector<Token> tokens = tokenizer_.encode(read_text(file));
    tokens.resize(std::min(tokens.size(), static_cast<std::size_t>(most)));
    return tokens;
  }

  Flags flags_;
  std::vector<kvattn::CacheConfig> caches_;
  std::vector<float> shares_;
  Model model_;
  Tokenizer tokenizer_;
};

}  // namespace
}  // namespace engine

int main(int argc, char** argv) try {
  CLI::App app("Runs a Llama or Qwen2 model on kvattn.", "kvattn-engine");
  engine::Flags flags;
  engine::declare(app, flags);
  CLI11_PARSE(app, argc, argv)
  omp_set_num_threads(flags.threads);
  const engine::Program program(flags);
  if (app.count("--quality") > 0) {
    program.print_quality();
  } else if (app.count("--speed") > 0) {
    program.print_speed();
  } else if (app.count("--sampling") > 0) {
    program.print_sampling();
  } else {
    program.print_text();
  }
  if (std::fflush(stdout) != 0 || std::ferror(stdout) != 0) engine::fail("cannot write the output");
  return 0;
} catch (const std::exception& error) {
  std::fprintf(stderr, "kvattn-engine: %s\n", error.what());
  return 1;
}
