// kvattn-engine's command line, and its --help.
#pragma once

#include <CLI/CLI.hpp>

#include <optional>
#include <string>
#include <vector>

#include "model.hpp"

namespace engine {

struct Flags {
  std::string model;
  std::vector<std::string> caches;
  int threads = kvattn::OpenMP{}.threads();
  std::optional<Index> tokens;
  std::string prompt = "The science of optics began when";
  std::string prompt_from;
  bool chat = false;
  bool relaxed = false;
  std::vector<float> shares;
  std::string prompt_cache;
  bool prompt_cache_ro = false;
  std::string logits;
  Index draft = 0;
  Index context = INT32_MAX;
  std::string quality;
  Index window = 2048;
  Index chunk = INT32_MAX;
  std::string speed;
  std::string sampling;
  std::string task = "text";
  Index steps = 400;
};

inline constexpr const char* help_notes =
    R"(--tokens, --context, --window and --chunk read 32k as 32,768, and 1M as 1,048,576.

--quality cuts the text into windows. Each starts with an empty cache, and each token predicts the
next. --relaxed applies to each --cache, and not to the f32 cache that they are compared with.
  bits         a DenseCache's bytes for one window, in bits for each key or value element
  change       of the perplexity, from that with an f32 cache
  KL           the mean divergence of the next token's distribution from f32's, in nats
  same top     the share of positions whose likeliest token is the same as with f32
  recalled     the needles whose key greedy decoding would give in full. Up to 32 needles, such as
               "Key tiger: 58271.", lie in a window's first quarter and are asked for at its end

--speed decodes the text's last 64 tokens with each cache by turns. It reports the median of a whole
step, logits included, and the cache's bytes_live().

--sampling computes the text before the last --steps tokens once, densely and in f32;
--prompt-cache keeps that for another run. The tasks score:
  text         each step's prediction of the text
  needles      the keys of needles
  words        eight questions on which word is the most frequent, in a list that replaces the text
  generation   each step of greedy decoding with sampled values
Its KL and same top compare with dense attention on the same formats. The other columns are:
  attention ms one query's attention in all layers: the median of 64 steps
  speed        dense attention's time over that
  error        the standard error of the KL, if the tokens are taken as independent
  right, lost  the answers that greedy decoding would give; those that only dense attention would)";

inline void declare(CLI::App& app, Flags& flags) {
  app.footer(help_notes);
  const CLI::Validator positive = CLI::Range(1, 1 << 30).description("");
  const CLI::Validator units = CLI::AsSizeValue(/*kb_is_1000=*/false).description("");
  app.add_option("--model", flags.model, "A Hugging Face model's folder")->required();
  app.add_option("--cache", flags.caches, "Such as kv_cache_precision=u8. Default: f16")
      ->allow_extra_args(false);
  app.add_option("--threads", flags.threads, "Default: one for each core")
      ->check(CLI::Range(1, 1024).description(""));
  auto* const relaxed =
      app.add_flag("--relaxed", flags.relaxed, "Let attention round its products to 16 or 8 bits");
  auto* const shares =
      app.add_option(
             "--sample-below", flags.shares,
             "In decoding, sample the blocks of values with less than this share of the weight")
          ->type_name("SHARE")
          ->allow_extra_args(false);
  app.add_option("--tokens", flags.tokens, "To generate (64), or to use of a text (8192)")
      ->transform(units)
      ->check(positive);
  auto* const prompt = app.add_option("--prompt", flags.prompt,
                                      "The text to continue; it may spell out special tokens");
  auto* const file = app.add_option("--prompt-from", flags.prompt_from, "A file with that text");
  file->excludes(prompt)->check(CLI::ExistingPath);
  auto* const chat =
      app.add_flag("--chat", flags.chat, "Put the prompt as a user's question, in ChatML");
  auto* const saved =
      app.add_option("--prompt-cache", flags.prompt_cache, "A prompt file to load and to save");
  app.add_flag("--prompt-cache-ro", flags.prompt_cache_ro, "Only load that file, which must exist")
      ->needs(saved);
  auto* const logits =
      app.add_option("--logits", flags.logits, "A new file for each step's logits, as float32")
          ->check(CLI::NonexistentPath);
  auto* const draft =
      app.add_option("--draft", flags.draft, "Guess up to so many tokens at each step (0 to 63)")
          ->check(CLI::Range(0, 63).description(""));
  auto* const context =
      app.add_option("--context", flags.context,
                     "Drop the middle of the text beyond so many tokens (256 or more)")
          ->transform(units)
          ->check(CLI::Range(256, 1 << 30).description(""))
          ->excludes(saved);
  auto* const quality =
      app.add_option("--quality", flags.quality, "Compare each --cache with f32 on this text file")
          ->excludes(prompt, file, chat, saved, logits, draft, context, shares);
  app.add_option("--window", flags.window, "The context for --quality (2048)")
      ->transform(units)
      ->check(positive)
      ->needs(quality);
  app.add_option("--chunk", flags.chunk, "The tokens that --quality takes at once (a window)")
      ->transform(units)
      ->check(positive)
      ->needs(quality);
  auto* const speed =
      app.add_option("--speed", flags.speed, "Time each --cache at the end of this text file")
          ->excludes(prompt, file, chat, saved, logits, draft, context, quality, shares);
  auto* const sampling =
      app.add_option("--sampling", flags.sampling,
                     "Compare each --sample-below with dense attention on this text file")
          ->needs(shares)
          ->excludes(prompt, file, chat, relaxed, logits, draft, context, quality, speed);
  app.add_option("--task", flags.task, "What --sampling scores (text)")
      ->check(CLI::IsMember({"text", "needles", "words", "generation"}))
      ->needs(sampling);
  app.add_option("--steps", flags.steps, "The tokens that --sampling decodes (400)")
      ->check(positive)
      ->needs(sampling);
}

}  // namespace engine
