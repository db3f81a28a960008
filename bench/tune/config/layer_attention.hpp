// Reads the heads, the dims and the window of one layer.
#pragma once

#include "tune/config/layer_types.hpp"

namespace kvattn::bench {

inline constexpr Names kv_head_names = {"num_key_value_heads_per_layer",
                                        "decoder_num_key_value_heads",
                                        "num_key_value_heads",
                                        "num_kv_heads",
                                        "n_kv_heads",
                                        "n_head_kv",
                                        "kv_n_heads",
                                        "multi_query_group_num",
                                        "num_attention_groups",
                                        "num_query_groups"};

/// The attention to the layer's own tokens, before any indexer. `fields` are those of one layer.
/// Throws UnknownModel.
Attention layer_attention(const Fields& fields, LayerType type);

}  // namespace kvattn::bench
