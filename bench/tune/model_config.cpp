#include "tune/model_config.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>
#include <nlohmann/json.hpp>

#include <algorithm>
#include <cerrno>
#include <cmath>
#include <cstring>
#include <filesystem>
#include <fstream>
#include <optional>

namespace kvattn::bench {
namespace {

using Names = std::initializer_list<const char*>;

/// What Transformers assumes for a field that a file leaves out, as nested configurations do.
const nlohmann::json& model_defaults() {
  static const nlohmann::json defaults = nlohmann::json::parse(R"({
    "llama": {"hidden_size": 4096, "num_attention_heads": 32},
    "mistral": {"hidden_size": 4096, "num_attention_heads": 32, "num_key_value_heads": 8},
    "qwen2": {"hidden_size": 4096, "num_attention_heads": 32},
    "qwen3": {"num_attention_heads": 32, "head_dim": 128},
    "qwen3_moe": {"hidden_size": 2048, "num_attention_heads": 32, "num_key_value_heads": 4},
    "gemma": {"num_attention_heads": 16, "num_key_value_heads": 16, "head_dim": 256},
    "gemma2": {"num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 256},
    "gemma3_text": {"num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 256},
    "falcon": {"hidden_size": 4544, "num_attention_heads": 71, "multi_query": true},
    "gpt2": {"n_embd": 768, "n_head": 12, "n_positions": 1024},
    "gpt_bigcode": {"n_embd": 768, "n_head": 12, "multi_query": true},
    "whisper": {"d_model": 384, "decoder_attention_heads": 6, "max_target_positions": 448}
  })");
  return defaults;
}

/// The fields of the text model, and behind them the defaults of its type.
class Fields {
 public:
  explicit Fields(nlohmann::json root) : given_(std::move(root)) {
    for (const char* name : {"thinker_config", "text_config", "llm_config", "language_config"}) {
      if (given_.contains(name) && given_[name].is_object()) given_ = nlohmann::json(given_[name]);
    }
    if (given_.contains("attn_config") && given_["attn_config"].is_object()) {
      given_.update(nlohmann::json(given_["attn_config"]));
    }
    if (given_.contains("model_type") && given_["model_type"].is_string()) {
      type_ = given_["model_type"].get<std::string>();
    }
    defaults_ = model_defaults().value(type_, nlohmann::json::object());
  }

  const std::string& type() const { return type_; }

  std::optional<Index> count(Names names) const {
    const auto [name, value] = find(names);
    if (value.is_null()) return std::nullopt;
    const double number = value.is_number() ? value.get<double>() : 0;
    if (number < 1 || number > 1e15 || number != std::floor(number)) {
      throw ArgumentError(
          fmt::format("{} is {}; it must be a positive whole number", name, value.dump()));
    }
    return static_cast<Index>(number);
  }

  Index required_count(Names names) const {
    if (const std::optional<Index> number = count(names)) return *number;
    throw ArgumentError(
        fmt::format("it has none of {}; give the shape with --heads, --kv-heads "
                    "and --head-dim, without --config",
                    fmt::join(names, ", ")));
  }

  bool flag(const char* name) const {
    const nlohmann::json value = find({name}).second;
    if (value.is_null() || value.is_boolean()) return value == true;
    throw ArgumentError(fmt::format("{} is {}; it must be true or false", name, value.dump()));
  }

 private:
  /// A field that is given as null is unset, and does not take its default.
  std::pair<const char*, nlohmann::json> find(Names names) const {
    for (const char* name : names) {
      if (given_.contains(name) && !given_[name].is_null()) return {name, given_[name]};
    }
    for (const char* name : names) {
      if (!given_.contains(name) && defaults_.contains(name)) return {name, defaults_[name]};
    }
    return {"", nullptr};
  }

  nlohmann::json given_;
  nlohmann::json defaults_;
  std::string type_;
};

Index kv_heads(const Fields& fields, Index query_heads) {
  // Falcon's older decoder has one KV head if it is multi-query, whatever num_kv_heads says.
  const bool counted = fields.flag("new_decoder_architecture") || fields.count({"n_head_kv"}) ||
                       fields.count({"num_key_value_heads"});
  if (fields.flag("multi_query") && !counted) return 1;
  return fields
      .count({"num_key_value_heads", "num_kv_heads", "n_head_kv", "kv_n_heads",
              "multi_query_group_num"})
      .value_or(query_heads);
}

Index head_dim(const Fields& fields, Index query_heads) {
  if (const std::optional<Index> dim = fields.count({"head_dim", "kv_channels", "d_kv"})) {
    return *dim;
  }
  const Index width = fields.required_count({"hidden_size", "n_embd", "n_embed", "d_model"});
  if (width % query_heads != 0) {
    throw ArgumentError(
        fmt::format("it has no head_dim, and its width, {}, is no multiple of its {} heads", width,
                    query_heads));
  }
  return width / query_heads;
}

/// Python writes these words, which JSON lacks. No field that matters here has them in its name.
std::string without_infinities(std::string text) {
  for (const std::string_view word : {"Infinity", "NaN"}) {
    for (std::size_t at = 0; (at = text.find(word, at)) != std::string::npos;) {
      text.replace(at, word.size(), "0");
    }
  }
  return text;
}

nlohmann::json parse_object(const std::string& text) {
  if (text.starts_with("\xff\xfe") || text.starts_with("\xfe\xff")) {
    throw ArgumentError("it is UTF-16; save it as UTF-8");
  }
  try {
    nlohmann::json root =
        nlohmann::json::parse(without_infinities(text), nullptr, true, /*ignore_comments=*/true);
    if (root.is_object()) return root;
  } catch (const nlohmann::json::exception& error) {
    const std::string cause = error.what();
    throw ArgumentError("it is not JSON:" + cause.substr(cause.find(']') + 1));
  }
  throw ArgumentError("it must hold a JSON object");
}

}  // namespace

Workload parse_model_config(const std::string& text) {
  const Fields fields(parse_object(text));
  if (fields.count({"kv_lora_rank"})) {
    throw ArgumentError("it has kv_lora_rank, and latent attention (MLA) is not supported");
  }
  Workload workload;
  workload.name = fields.type().empty() ? "config.json" : fields.type();
  workload.query_heads = fields.required_count(
      {"decoder_attention_heads", "num_attention_heads", "n_head", "n_heads", "num_heads"});
  const Index dim = head_dim(fields, workload.query_heads);
  workload.shape = {kv_heads(fields, workload.query_heads), dim,
                    fields.count({"v_head_dim"}).value_or(dim)};
  constexpr Index usual_tokens = 8192;
  workload.tokens = std::min(
      usual_tokens, fields.count({"max_target_positions", "max_position_embeddings", "n_positions"})
                        .value_or(usual_tokens));
  return workload;
}

Workload read_model_config(const std::string& path) {
  std::error_code ignored;
  const std::string name = std::filesystem::is_directory(path, ignored)
                               ? (std::filesystem::path(path) / "config.json").string()
                               : path;
  std::ifstream file(name, std::ios::binary);
  if (!file) throw ArgumentError(fmt::format("cannot read {}: {}", name, std::strerror(errno)));
  constexpr std::size_t most_bytes = std::size_t{16} << 20;
  std::string text(most_bytes, '\0');
  text.resize(static_cast<std::size_t>(file.read(text.data(), most_bytes).gcount()));
  try {
    if (text.size() == most_bytes) throw ArgumentError("it is too large to be a config.json");
    return parse_model_config(text);
  } catch (const ArgumentError& error) {
    throw ArgumentError(fmt::format("{}: {}", name, error.what()));
  }
}

}  // namespace kvattn::bench
