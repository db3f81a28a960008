"""Small random models whose attention has DeepSeek's shapes, and caches for them."""

from typing import Any

import torch
from transformers import AutoModelForCausalLM, Cache, DeepseekV3Config, DeepseekV32Config

# The latents, the heads' dims and the top 2,048 keep their defaults, which are the real models'.
SIZES: dict[str, Any] = {
    "vocab_size": 1000,
    "hidden_size": 1024,
    "intermediate_size": 1024,
    "num_hidden_layers": 2,
    "first_k_dense_replace": 2,
    "num_attention_heads": 16,
    "num_key_value_heads": 16,
    "q_lora_rank": 256,
}


def random_model(is_sparse: bool, dtype: torch.dtype, attention: str | None) -> Any:  # noqa: ANN401
    config = (
        DeepseekV32Config(**SIZES, index_n_heads=16) if is_sparse else DeepseekV3Config(**SIZES)
    )
    model = AutoModelForCausalLM.from_config(config, dtype=dtype, attn_implementation=attention)  # type: ignore[no-untyped-call]
    return model.eval()


def fill(cache: Cache, model: Any, tokens: int) -> None:  # noqa: ANN401
    """With random keys, since repeated ones would tie in the indexer."""
    config, generator = model.config, torch.Generator().manual_seed(0)

    def keys(dim: int) -> torch.Tensor:
        return torch.randn(1, 1, tokens, dim, generator=generator, dtype=model.dtype)

    for i in range(config.num_hidden_layers):
        cache.update(keys(config.kv_lora_rank), keys(config.qk_rope_head_dim), i)
        if isinstance(config, DeepseekV32Config):
            counts = torch.arange(tokens + 1)[None]
            cache.update_compressed_states(keys(config.index_head_dim)[0], i, counts, tokens)
