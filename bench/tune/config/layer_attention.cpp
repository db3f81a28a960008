#include "tune/config/layer_attention.hpp"

#include <fmt/format.h>

#include "tune/config/sparse_style.hpp"

namespace kvattn::bench {
namespace {

Index query_heads(const Fields& fields) {
  const Field heads =
      fields.find({"num_attention_heads_per_layer", "decoder_attention_heads",
                   "decoder_num_attention_heads", "num_decoder_attention_heads",
                   "num_attention_heads", "n_head", "n_heads", "num_heads", "attention_heads"});
  if (heads) return heads.count();
  throw UnknownModel(
      "it has no num_attention_heads, under any name that the tuner knows; it may be the config of "
      "an adapter, or of a model without attention");
}

Index kv_heads(const Fields& fields, Index query_heads) {
  // Falcon's older decoder has one KV head if it is multi-query, whatever num_kv_heads says.
  const bool counted = fields.find({"new_decoder_architecture"}).flag_or(false) ||
                       fields.find({"n_head_kv", "num_key_value_heads"});
  if (fields.find({"multi_query"}).flag_or(false) && !counted) return 1;
  if (!fields.find({"multi_query_attention"}).flag_or(true)) return query_heads;
  return fields.find(kv_head_names).count_or(query_heads);
}

Index head_dim(const Fields& fields, Index query_heads) {
  // Zamba attends over the hidden state joined to the embedding, which its kv_channels ignores.
  const bool doubled = fields.is_type({"zamba", "zamba2"});
  const Field dim =
      fields.find({"attention_head_dim", "head_dim", "kv_channels", "d_kv", "d_head", "dim_head"});
  const bool ignored =
      (doubled && dim.name() == "kv_channels") || fields.is_type({"deepseek_ocr2_text"});
  if (dim && !ignored) return dim.count();
  const Field own = fields.find({"attention_hidden_size"});
  const Field field =
      own ? own
          : fields.require({"hidden_size", "n_embd", "n_embed", "d_model", "embed_dim"},
                           "without head_dim, the size of a head comes from one of them");
  const Index width = field.count() * (doubled && !own ? 2 : 1);
  if (width % query_heads != 0) {
    field.refuse(
        fmt::format("that is no multiple of its {} heads, and there is no head_dim", query_heads));
  }
  return width / query_heads;
}

/// What the fields say of every layer, apart from its window.
Attention common_attention(const Fields& fields) {
  const Index heads = query_heads(fields);
  const Field use_mla = fields.find({"use_mla"});
  if (use_mla.flag_or(static_cast<bool>(fields.find({"kv_lora_rank"})))) {
    const Index rank = fields.require({"kv_lora_rank"}).count();
    const Index rope = fields.require({"qk_rope_head_dim"}, "MLA needs it").count(0);
    return {.query_heads = heads, .shape = {1, rank + rope, rank}, .latent = true};
  }
  const Field split = fields.find_given({"qk_nope_head_dim", "qk_rope_head_dim", "qk_head_dim"});
  if (split && !use_mla && split.value() != 0) split.refuse("that needs a kv_lora_rank");
  const Index dim = head_dim(fields, heads);
  return {heads, {kv_heads(fields, heads), dim, fields.find({"v_head_dim"}).count_or(dim)}};
}

void set_head_dim(Shape& shape, const Field& dim, const Fields& fields) {
  shape.key_dim = dim.count_or(shape.key_dim);
  if (dim && !fields.find({"v_head_dim"})) shape.value_dim = shape.key_dim;
}

void apply_sliding_fields(Attention& attention, const Fields& fields) {
  if (!fields.find({"use_sliding_window"}).flag_or(true)) return;
  if (!fields.mentions(window_names)) {
    fields.require(window_names, "its sliding layers need one of them");
  }
  attention.window = fields.find(window_names).limit();
  if (const Field before = fields.find({"sliding_window_size"}); before && is_mimo(fields)) {
    attention.window = before.count() + 1;  // the field does not count the query's own token
  }
  attention.query_heads = fields.find({"swa_num_attention_heads", "num_sliding_attention_heads"})
                              .count_or(attention.query_heads);
  if (attention.latent) return;
  Shape& shape = attention.shape;
  const Index factor = fields.is_type({"mimo_v2_flash"}) ? 2 : 1;
  shape.heads = fields.find({"swa_num_key_value_heads"}).count_or(factor * shape.heads);
  set_head_dim(shape, fields.find({"swa_head_dim"}), fields);
  shape.value_dim = fields.find({"swa_v_head_dim"}).count_or(shape.value_dim);
}

/// Gemma 4's fields, which a `per_layer_config` replaces. With `attention_k_eq_v`, keys and values
/// come from one projection, but are normalized apart, so both are stored.
void apply_global_fields(Shape& shape, const Fields& fields) {
  if (fields.find({"per_layer_config"})) return;
  set_head_dim(shape, fields.find({"global_head_dim"}), fields);
  if (fields.find({"attention_k_eq_v"}).flag_or(true)) {
    shape.heads = fields.find({"num_global_key_value_heads"}).count_or(shape.heads);
  }
}

/// `own` is the attention of a layer's entry in `block_configs`.
void apply_block_fields(Attention& attention, const Field& own) {
  attention.shape.heads = own.member("num_key_value_heads").count_or(attention.shape.heads);
  if (const Field group = own.member("n_heads_in_group")) {
    if (attention.query_heads % group.count() != 0) {
      group.refuse(fmt::format("it must divide the {} query heads", attention.query_heads));
    }
    attention.shape.heads = attention.query_heads / group.count();
  }
  if (const Field window = own.member("window_length")) attention.window = window.limit();
}

/// DeepSeek V4's layers all have a window, and one head whose keys are also its values.
Attention window_of_compressed(const Fields& fields) {
  if (const Field heads = fields.find(kv_head_names); heads.count_or(1) != 1) {
    heads.refuse("a model with compressed keys has one KV head");
  }
  const Index dim = fields.require({"head_dim"}).count();
  return {.query_heads = query_heads(fields),
          .shape = {1, dim, dim},
          .window = fields.require({"sliding_window"}).count(),
          .latent = true,
          .keys_as_values = true};
}

/// Its window layers have an MLA of their own, which a `per_layer_config` replaces.
Attention window_of_dots3(const Fields& fields) {
  Attention attention = common_attention(fields);
  attention.window = fields.find({"sliding_window", "sliding_window_size"}).count_or(512);
  if (fields.mentions({"per_layer_config"})) return attention;
  const Index rank = fields.find({"swa_kv_lora_rank"}).count_or(1024);
  const Index unrotated = fields.find({"swa_qk_nope_head_dim"}).count_or(192);
  const Index dim = fields.find({"swa_head_dim"}).count_or(256, unrotated);
  const Index rope = fields.find({"swa_qk_rope_head_dim"}).count_or(dim - unrotated, 0);
  attention.query_heads = fields.find({"swa_num_attention_heads"}).count_or(64);
  attention.shape = {1, rank + rope, rank};
  return attention;
}

/// Mistral Large 4 stores no rotary dims in the layers that it does not rotate.
void drop_unused_rope(Shape& shape, const Fields& fields) {
  const Field rotated = fields.find({"no_rope_layers"});
  const Index every = fields.find({"no_rope_layer_interval"}).count_or(4);
  if (rotated ? rotated.count(0, 1) == 0 : (fields.layer() + 1) % every == 0) {
    shape.key_dim = shape.value_dim;
  }
}

}  // namespace

Attention layer_attention(const Fields& fields, LayerType type) {
  if (sparse_style(fields) == SparseStyle::compressed) return window_of_compressed(fields);
  if (fields.is_type({"dots3_note_text"}) && type == LayerType::sliding) {
    return window_of_dots3(fields);
  }
  Attention attention = common_attention(fields);
  if (fields.is_type({"mistral_large4_text"})) drop_unused_rope(attention.shape, fields);
  if (type == LayerType::full || type == LayerType::hybrid) {
    apply_global_fields(attention.shape, fields);
  }
  if (type == LayerType::sliding || type == LayerType::hybrid_sliding) {
    apply_sliding_fields(attention, fields);
  }
  if (type == LayerType::chunked) {
    attention.window =
        fields.require({"attention_chunk_size"}, "its chunked layers need it").limit();
    attention.chunked = attention.window > 0;
  }
  apply_block_fields(attention, fields.find({"block_configs"}).member("attention"));
  return attention;
}

}  // namespace kvattn::bench
