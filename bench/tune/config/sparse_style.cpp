#include "tune/config/sparse_style.hpp"

#include <algorithm>

namespace kvattn::bench {
namespace {

using NameList = std::vector<std::string>;

/// A family's class ignores the fields that are left out for it, and other engines may not. So they
/// are refused. A family that is not named has the fields of GLM's.
NameList top_keys_names(const Fields& fields) {
  // The last two change only arithmetic, or the layers that predict further tokens.
  NameList names = {"index_topk", "index_n_heads", "index_head_dim", "indexer_rope_interleave",
                    "index_share_for_mtp_iteration"};
  const auto add = [&](Names more) { names.insert(names.end(), more.begin(), more.end()); };
  if (fields.is_type({"deepseek_v32", "axk2"})) return names;
  if (fields.is_type({"dots3_note_text"})) {
    add({"use_dsa", "swa_kv_lora_rank", "swa_q_lora_rank", "swa_qk_rope_head_dim",
         "swa_qk_nope_head_dim"});
    return names;
  }
  add({"indexer_types"});
  if (fields.is_type({"hy_v4", "hy_v4_vl_text"})) return names;
  add({"index_topk_pattern", "index_topk_freq", "index_skip_topk_offset"});
  if (fields.is_type({"mistral_large4_text"})) add({"kv_source_layers"});
  if (fields.is_type({"glm5_next_text"})) {
    add({"index_kpool", "index_kpool_always_select_tail", "index_kpool_compress"});
  }
  return names;
}

}  // namespace

SparseStyle sparse_style(const Fields& fields) {
  if (fields.is_type({"kolibri1_1"})) return SparseStyle::two_stages;
  if (fields.is_type({"deepseek_v4"}) || fields.has({"compress_ratios", "compress_rates"})) {
    return SparseStyle::compressed;
  }
  if (fields.is_type({"qwen4_text", "qwen4_moe_text", "qwen4_exp_text"}) ||
      fields.find({"indexer_budget"})) {
    return SparseStyle::top_pools;
  }
  if (fields.find({"index_topk_blocks"}) ||
      fields.find({"sparse_attention_config"}).member("sparse_topk_blocks")) {
    return SparseStyle::top_blocks;
  }
  const Field top = fields.find({"index_topk"});
  return top && top.value() != 0 ? SparseStyle::top_keys : SparseStyle::none;
}

std::vector<std::string> sparse_field_names(const Fields& fields) {
  switch (sparse_style(fields)) {
    case SparseStyle::top_keys: return top_keys_names(fields);
    case SparseStyle::top_pools:
      return {"indexer_budget", "indexer_n_heads", "indexer_kv_heads", "indexer_head_dim",
              "indexer_compress_ratio"};
    case SparseStyle::top_blocks:
      return {"index_topk_blocks", "index_n_heads",      "index_head_dim",
              "index_block_size",  "index_local_blocks", "sparse_attention_config"};
    case SparseStyle::two_stages:
      return {"index_topk",      "index_pool_size",       "index_compression",
              "index_num_heads", "index_num_sink_tokens", "index_num_local_tokens",
              "index_layers",    "kv_source_layers"};
    case SparseStyle::compressed:
      return {"index_topk",     "index_n_heads",     "index_head_dim",   "compress_ratios",
              "compress_rates", "compress_rate_csa", "compress_rate_hca"};
    case SparseStyle::none: break;
  }
  return {};
}

Field sparse_field(const Fields& fields, const char* name) {
  return std::ranges::count(sparse_field_names(fields), name) > 0 ? fields.find({name}) : Field();
}

}  // namespace kvattn::bench
