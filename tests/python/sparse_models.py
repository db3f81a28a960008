"""Tiny random models of the families that choose their keys. Each chooses about 8."""

import functools

import torch
import transformers as hf

from tiny_models import SMALL

EXPERTS = {"moe_intermediate_size": 16, "num_experts_per_tok": 1}
ROUTED = EXPERTS | {"n_routed_experts": 2, "n_group": 1, "topk_group": 1}
INDEXER = {"index_topk": 8, "index_head_dim": 32, "index_n_heads": 8}
LATENT = SMALL | ROUTED | INDEXER | {"num_key_value_heads": 4, "head_dim": 16}
LATENT |= {"kv_lora_rank": 32, "q_lora_rank": 32, "qk_rope_head_dim": 16, "qk_nope_head_dim": 16}
LATENT |= {"v_head_dim": 24, "mlp_layer_types": ["dense"] * 2}
THREE = {"num_hidden_layers": 3, "mlp_layer_types": ["dense"] * 3}
HYBRID = {"layer_types": ["linear_attention", "indexed_attention"]}
QWEN = SMALL | HYBRID | {"hc_count": 2, "hc_lowrank": 8, "indexer_n_heads": 8}
QWEN |= {"indexer_kv_heads": 1, "indexer_head_dim": 32, "indexer_budget": 8}
QWEN |= {"indexer_compress_ratio": 4, "linear_key_head_dim": 8, "linear_value_head_dim": 8}
QWEN |= {"linear_num_key_heads": 2, "linear_num_value_heads": 2}
QWEN_MOE = QWEN | EXPERTS | {"num_experts": 2, "shared_expert_intermediate_size": 16}
VISION = {"hidden_size": 32, "intermediate_size": 32}

CONFIGS = {
    "deepseek_v32": lambda: hf.DeepseekV32Config(**LATENT),
    "axk2": lambda: hf.AXK2Config(**LATENT),
    "glm_moe_dsa": lambda: hf.GlmMoeDsaConfig(**LATENT, indexer_types=["full", "shared"]),
    "hy_v4": lambda: hf.HYV4Config(**LATENT, hc_mult=2, learnable_sink_init=1.0),
    "dots3_note": lambda: hf.Dots3NoteTextConfig(
        **LATENT,
        layer_types=["indexed_attention", "sliding_attention"],
        sliding_window=9,
        per_layer_config={1: {"kv_lora_rank": 48, "head_dim": 32}},
    ),
    # Its later layers read the first one's latents, and the last has an indexer of its own.
    "mistral_large4": lambda: hf.MistralLarge4Config(
        text_config=LATENT
        | THREE
        | {"kv_source_layers": [0, 0, 0], "indexer_types": ["full", "shared", "full"]},
        vision_config=VISION | {"num_hidden_layers": 1, "num_attention_heads": 2},
    ),
    "glm5_next": lambda: hf.Glm5NextConfig(
        text_config=LATENT
        | HYBRID
        | {"qk_rope_head_dim": 0, "index_kpool": 4, "hc_mult": 2, "hc_sinkhorn_iters": 2}
        | {"linear_head_dim": 8, "linear_num_heads": 2},
        vision_config=VISION
        | {"depth": 1, "num_heads": 2, "out_hidden_size": 64, "projection_intermediate_size": 32},
    ),
    "qwen4": lambda: hf.Qwen4TextConfig(**QWEN),
    "qwen4_moe": lambda: hf.Qwen4MoeTextConfig(**QWEN_MOE),
    "qwen4_exp": lambda: hf.Qwen4ExpTextConfig(**QWEN_MOE),
    "minimax_m3": lambda: hf.MiniMaxM3VLTextConfig(
        **SMALL,
        layer_types=["indexed_attention", "full_attention"],
        mlp_layer_types=["dense"] * 2,
        dense_intermediate_size=64,
        rotary_dim=16,
        index_n_heads=2,
        index_head_dim=32,
        index_block_size=4,
        index_topk_blocks=3,
    ),
    "deepseek_v4": lambda: hf.DeepseekV4Config(
        **SMALL
        | EXPERTS
        | INDEXER
        | {"num_hidden_layers": 3, "num_key_value_heads": 1}
        | {"index_topk": 3},
        layer_types=[
            "compressed_sparse_attention",
            "sliding_attention",
            "heavily_compressed_attention",
        ],
        compress_rates={"compressed_sparse_attention": 4, "heavily_compressed_attention": 8},
        mlp_layer_types=["moe"] * 3,
        n_routed_experts=2,
        q_lora_rank=32,
        sliding_window=9,
        o_groups=2,
        o_lora_rank=16,
        hc_mult=2,
        hc_sinkhorn_iters=2,
    ),
    "kolibri1_1": lambda: hf.Kolibri1_1Config(
        **SMALL | {"num_hidden_layers": 3},
        layer_types=["sliding_attention", "indexed_attention", "indexed_attention"],
        sliding_window=9,
        mlp_only_layers=[0, 1, 2],
        mlp_only_intermediate_size=64,
        index_topk=4,
        index_pool_size=16,
        index_compression=4,
        index_num_heads=2,
        index_num_local_tokens=2,
        index_num_sink_tokens=2,
    ),
}


@functools.cache
def sparse_models(family: str) -> list[hf.PreTrainedModel]:
    """The same weights with eager attention, and with ours."""
    pair = []
    for attention in ("eager", "kvattn"):
        torch.manual_seed(1)
        config = CONFIGS[family]()
        has_images = hasattr(config, "vision_config")
        kind = hf.AutoModelForImageTextToText if has_images else hf.AutoModelForCausalLM
        pair.append(kind.from_config(config, attn_implementation=attention).eval())
    return pair
