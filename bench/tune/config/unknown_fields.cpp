#include "tune/config/unknown_fields.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <map>
#include <sstream>
#include <string_view>

#include "tune/config/sparse_style.hpp"

namespace kvattn::bench {
namespace {

// Each list holds patterns, in which * stands for any text. They are matched against a name with an
// underscore added at either end, so that *_kv_* finds the word wherever it stands.

/// Names that speak of heads, of what is cached, of which keys are read, or of which layers attend.
constexpr const char* cache_patterns = R"(
    *_kv* *kv_* *_key_value* *_cache* *_heads_* *head_dim* *head_size* *dim_head* *_query_group*
    *_latent_* *_mla_* _use_cla_ *_yoco_* *_k_eq_v_* *_dim_factor_* *_shar*_att* *_att*_shar*
    *_shar*_layer* *_layer*_shar* *_window* *_sliding_* *_swa_* *_local_att* *_global_att*
    *_att*_chunk* *_chunk*_att* *_sink_token* *_sink_size* *_keep_first_* *_mem_len_* *_evict*
    *_compress* _index_* *_indexer_* *_spars*_att* *_att*_spars* *_blocksparse_* _sparse_config_
    *_nsa_* *_dsa_* *_moba_* *_dilated_* *_cross_att* *_hybrid_* *_loop_* *_loops_* *_cycles_*
    *_ut_steps_* *_recurrence_* *_layer*_type* *_layer*_pattern* *_block_type* *_mixer_*
    *_att*_layer_* *_att*_layers_* *_layer*_attn_* *_att*_type* *_att*_pattern* *_att*_interval_*
    *_att*_period_* *_att*_every_* *_att*_freq* *_att*_idx* *_att*_indices_* *_att*_config*
    *_att*_setting* *_att*_method_* *_att*_groups_* *_att*_span_* *_multi_query_* *_gqa_* _skip_
    *_multiquery_* *_mqa_* *_shared_head* *_per_head_* _key_size_ _key_dim_ _key_length_ _d_k_ _d_v_
    _value_size_ _value_dim_ _value_length_ _qk_dim_ _v_dim_ *_att*_topk_* *_att*_top_k_*
    *_skip_layer* _sparse_*block* _sparse_top* _sparse_*index*
    *_topk_block* *_top_k_block* *_block*_topk_* *_block*_top_k_* *_topk_key* *_top_k_key*
    *_select*_block* *_block*_select* *_init_block* _local_block*)";

/// The cache names that no word from `harmless_patterns` excuses.
constexpr const char* grave_patterns =
    "*_kv_*compress* *_compress*_kv_* *_kv_*shar* *_shar*_kv_* *_kv_*window* *_qkv_head*";

/// The cache names that the other files of this folder read.
constexpr const char* read_patterns = R"(
    _num_attention_heads_ _num_attention_heads_per_layer_ _decoder_attention_heads_ _n_heads_
    _decoder_num_attention_heads_ _num_decoder_attention_heads_ _attention_heads_ _num_heads_
    _num_key_value_heads_ _num_key_value_heads_per_layer_ _decoder_num_key_value_heads_
    _num_kv_heads_ _n_kv_heads_ _n_head_kv_ _kv_n_heads_ _num_attention_groups_ _num_query_groups_
    _multi_query_ _multi_query_attention_ _multi_query_group_num_ _head_dim_ _attention_head_dim_
    _kv_channels_ _d_kv_ _dim_head_ _v_head_dim_ _global_head_dim_ _num_global_key_value_heads_
    _attention_k_eq_v_ _swa_num_attention_heads_ _num_sliding_attention_heads_ _swa_head_dim_
    _swa_num_key_value_heads_ _swa_v_head_dim_ _kv_lora_rank_ _qk_rope_head_dim_ _use_mla_
    _num_kv_shared_layers_ _sliding_window_ _sliding_window_size_ _attention_window_size_
    _local_attention_window_ _window_size_ _use_sliding_window_ _max_window_layers_
    _sliding_window_pattern_ __sliding_window_pattern_ _global_att*_every_n_layers_
    _attention_chunk_size_ _layer_types_ _layers_block_type_ _block_types_ _attention_layers_
    _attention_types_ _hybrid_override_pattern_ _hybrid_layer_ids_ _attn_type_list_
    _attn_layer_indices_ _attn_layer_period_ _attn_layer_offset_ _full_attn_idxs_
    _full_attention_interval_ _linear_attn_config_ _attn_config_ _cross_attention_layers_
    _add_cross_attention_ _hybrid_layer_pattern_)";

/// Names that concern another part of the model, or arithmetic that costs no time.
constexpr const char* harmless_patterns = R"(
    *_encoder_* *_vision_* *_visual_* _vit_* *_audio_* _image_* _video_* _mm_* *resampler_* _t2u_*
    _mtp_* *_mlp_* *_ffn_* *_moe_* *_expert* *_ngram_* *_dropout_* *_pdrop_* *norm* *_bias_*
    *_scale_* *_theta_* *_rope_type* *_gate_* *_dtype_* *_qkv_* _use_cache_ _cache_implementation_
    *_cache_dir_ _*_quant*_ _use_cache_kernel_ _qk_head_dim_ _q_head_dim_ _qk_nope_head_dim_
    _mla_use_nope_ _mla_scale_* _cross_attention_hidden_size_ _dual_chunk_attention_config_
    _use_shared_attention_adapter_ _scale_attn_by_inverse_layer_idx_ *_attn_res_*
    _prefix_dense_sliding_window_pattern_ _compression_config_ _for_llm_compressor_ _use_kv_cache_
    _medusa_* *_classification_*)";

/// Names that describe recurrent layers, whose state has a fixed size.
constexpr const char* recurrent_patterns = R"(
    *_mamba_* *_ssm_* _linear_*head* *_linear_att* _linear_conv_* _state_size_ _conv_L_cache_
    _lru_* _kda_* _lightning_* *_rwkv_*)";

/// Switches that may make a sparse model dense, and so matter when they are off.
constexpr const char* sparse_switch_patterns = R"(
    _use_dsa_ _enable_dsa_ _use_indexer_ _enable_indexer_ _use_sparse_att* _enable_sparse_att*)";

/// Fields that leave the decoder's cache alone in one type of model, though not in others.
bool is_harmless_here(const std::string& type, const std::string& key) {
  static const std::map<std::string, std::string> keys = {
      {"led", "attention_window"},
      {"bigbird_pegasus", "attention_type"},
      {"longcat_flash", "attention_method"},
      {"modernbert-decoder", "local_attention"}};
  return keys.contains(type) && keys.at(type) == key;
}

bool fits(std::string_view pattern, std::string_view name) {
  std::size_t star = pattern.find('*');
  if (star == std::string_view::npos) return name == pattern;
  if (!name.starts_with(pattern.substr(0, star))) return false;
  name.remove_prefix(star);
  while (true) {
    pattern.remove_prefix(star + 1);
    star = pattern.find('*');
    if (star == std::string_view::npos) return name.ends_with(pattern);
    const std::size_t found = name.find(pattern.substr(0, star));
    if (found == std::string_view::npos) return false;
    name.remove_prefix(found + star);
  }
}

bool matches(const char* patterns, const std::string& key) {
  const std::string name = "_" + key + "_";
  std::istringstream words(patterns);
  for (std::string pattern; words >> pattern;) {
    if (fits(pattern, name)) return true;
  }
  return false;
}

bool is_off(const nlohmann::json& value) {
  return value.empty() || value == false || value == 0 ||
         (value.is_string() && value.get_ref<const std::string&>().empty());
}

std::string key_of(const Field& field) { return field.name().substr(field.name().rfind('.') + 1); }

bool is_unknown(const Field& field, const std::string& type) {
  const std::string key = key_of(field);
  const nlohmann::json& value = field.value();
  if (is_off(value) || value == "multihead_attention" || value == "grouped_query_attention") {
    return false;
  }
  if (!matches(cache_patterns, key) || matches(read_patterns, key)) return false;
  return matches(grave_patterns, key) ||
         !(matches(harmless_patterns, key) || matches(recurrent_patterns, key) ||
           is_harmless_here(type, key));
}

/// The members that are switched on in the attention of each of `block_configs`, and are not read.
std::vector<Field> unread_in_blocks(const Field& blocks) {
  std::vector<Field> unread;
  for (const Field& block : blocks.items()) {
    const Field attention = block.member("attention");
    for (const std::string& key : attention.keys()) {
      const Field field = attention.member(key);
      if (!is_off(field.value()) &&
          !matches("_n_heads_in_group_ _no_op_ _replace_with_linear_ _window_length_ _sparsify_ "
                   "_num_key_value_heads_",
                   key)) {
        unread.push_back(field);
      }
    }
  }
  return unread;
}

}  // namespace

void refuse_unknown_fields(const Fields& fields) {
  std::vector<Field> unknown = fields.all_set();
  const Field overrides = fields.find({"per_layer_config"});
  for (const std::string& layer : overrides.keys()) {
    const Field own = overrides.member(layer);
    for (const std::string& key : own.keys()) unknown.push_back(own.member(key));
  }
  const std::vector<std::string> sparse = sparse_field_names(fields);
  std::erase_if(unknown, [&](const Field& field) {
    const std::string key = key_of(field);
    const bool is_switch = !sparse.empty() && matches(sparse_switch_patterns, key);
    return !(is_switch || is_unknown(field, fields.type())) || std::ranges::count(sparse, key) > 0;
  });
  if (const Field blocks = fields.find({"block_configs"})) {
    std::ranges::copy(unread_in_blocks(blocks), std::back_inserter(unknown));
  }
  if (unknown.empty()) return;

  constexpr std::size_t most_named = 12;
  std::vector<std::string> names;
  for (const Field& field : unknown) {
    if (names.size() < most_named) names.push_back(field.name());
  }
  // The tuner knows some of these fields, but only in other families, or beside an index_topk.
  const auto is_of_indexer = [](const Field& field) { return key_of(field).starts_with("index"); };
  const bool lacks_top = sparse.empty() && std::ranges::any_of(unknown, is_of_indexer);
  throw UnknownModel(fmt::format(
      "the tuner does not know what {} {} to the cache{}{}", fmt::join(names, ", "),
      names.size() == 1 ? "does" : "do", fields.type().empty() ? "" : " of " + fields.type(),
      lacks_top ? " without index_topk, index_topk_blocks or indexer_budget" : ""));
}

void refuse_recurrent_fields(const Fields& fields) {
  for (const Field& field : fields.all_set()) {
    if (!is_off(field.value()) && matches(recurrent_patterns, key_of(field))) {
      field.refuse(
          "so it has recurrent layers, and no layer_types says which ones attend. If none does, "
          "the model has no KV cache");
    }
  }
}

}  // namespace kvattn::bench
