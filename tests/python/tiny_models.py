"""Tiny random models for the tests of kvattn.transformers, and inputs for them."""

import contextlib
import copy
import functools
from collections.abc import Iterator

import torch
import transformers as hf
from transformers.utils import ModelOutput

from kvattn.transformers import enable

SMALL = {
    "vocab_size": 96,
    "hidden_size": 64,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "initializer_range": 0.2,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": None,
}
SLIDING = SMALL | {"sliding_window": 9, "layer_types": ["sliding_attention", "full_attention"]}
CONFIGS = {
    "llama": lambda: hf.LlamaConfig(**SMALL),
    "qwen3": lambda: hf.Qwen3Config(**SMALL),
    "gemma2": lambda: hf.Gemma2Config(**SLIDING, attn_logit_softcapping=0.5),
    "gemma3": lambda: hf.Gemma3TextConfig(**SLIDING),
    "gpt-oss": lambda: hf.GptOssConfig(**SLIDING, num_local_experts=2, num_experts_per_tok=1),
    "t5": lambda: hf.T5Config(
        vocab_size=96,
        d_model=64,
        d_kv=32,
        d_ff=64,
        num_layers=3,
        num_decoder_layers=2,
        num_heads=2,
        decoder_start_token_id=0,
        eos_token_id=None,
    ),
    "t5gemma": lambda: hf.T5GemmaConfig(encoder=SLIDING, decoder=SLIDING, vocab_size=96),
    "shared keys": lambda: hf.Gemma4TextConfig(
        **SLIDING | {"num_hidden_layers": 4, "layer_types": SLIDING["layer_types"] * 2},
        num_kv_shared_layers=2,
        global_head_dim=64,
        vocab_size_per_layer_input=96,
        hidden_size_per_layer_input=8,
    ),
    "chunked": lambda: hf.Llama4TextConfig(
        **SMALL, attention_chunk_size=8, intermediate_size_mlp=64, num_local_experts=2
    ),
    "convolutions": lambda: hf.Lfm2Config(
        **SMALL | {"num_hidden_layers": 3}, layer_types=["full_attention", "conv", "full_attention"]
    ),
    "recurrent": lambda: hf.Qwen3NextConfig(
        **SMALL,
        layer_types=["linear_attention", "full_attention"],
        mlp_only_layers=[0, 1],
        linear_key_head_dim=8,
        linear_value_head_dim=8,
        linear_num_key_heads=2,
        linear_num_value_heads=2,
    ),
    "longrope": lambda: hf.Phi3Config(
        **SMALL | {"head_dim": 16},
        max_position_embeddings=256,
        original_max_position_embeddings=36,
        rope_parameters={
            "rope_type": "longrope",
            "short_factor": [1.0] * 8,
            "long_factor": [4.0] * 8,
        },
    ),
    "own work": lambda: hf.DiffLlamaConfig(**SMALL),  # on its cached values
    "latent": lambda: hf.DeepseekV3Config(
        **SMALL | {"num_key_value_heads": 4, "head_dim": 16},
        kv_lora_rank=32,
        q_lora_rank=32,
        qk_rope_head_dim=16,
        qk_nope_head_dim=16,
        v_head_dim=16,
    ),
}
DECODERS = ["llama", "qwen3", "gemma2", "gemma3", "gpt-oss"]
IDS = torch.randint(2, 96, (3, 30), generator=torch.Generator().manual_seed(0))
LONG = torch.randint(2, 96, (3, 400), generator=torch.Generator().manual_seed(4))
PADDING = (torch.arange(30) >= torch.tensor([[0], [13], [29]])).long()
COMPACT = "kv_cache_precision=compact4"
FINE = "key_cache_precision=u8; key_cache_group_size=channel"  # with exact values
ONE = {"input_ids": IDS[:1]}
PADDED = {"input_ids": IDS * PADDING, "attention_mask": PADDING}


@functools.cache
def models(family: str) -> list[hf.PreTrainedModel]:
    """The same weights with eager attention, and with ours."""
    pair = []
    for attention in ("eager", "kvattn"):
        torch.manual_seed(1)
        config = CONFIGS[family]()
        kind = hf.AutoModelForSeq2SeqLM if config.is_encoder_decoder else hf.AutoModelForCausalLM
        pair.append(kind.from_config(config, attn_implementation=attention).eval())
    return pair


def enabled(family: str, *config: object, **settings: float) -> list[hf.PreTrainedModel]:
    """Two copies of the model with eager attention, of which the second is enabled."""
    pair = [copy.deepcopy(models(family)[0]) for _ in range(2)]
    enable(pair[1], *config, **settings)
    return pair


def generate(model: hf.PreTrainedModel, **arguments: object) -> ModelOutput:
    torch.manual_seed(2)
    defaults = {"max_new_tokens": 12, "do_sample": False}
    return model.generate(**defaults | arguments, output_logits=True, return_dict_in_generate=True)


def assert_same(ours: ModelOutput, stock: ModelOutput) -> None:
    assert ours.sequences.tolist() == stock.sequences.tolist()
    torch.testing.assert_close(ours.logits, stock.logits, atol=5e-4, rtol=0)


@contextlib.contextmanager
def tokens_run(model: hf.PreTrainedModel) -> Iterator[list[int]]:
    """The number of tokens in each of the model's steps."""
    counts: list[int] = []
    layer = model.model.layers[0]
    with layer.register_forward_pre_hook(lambda _, inputs: counts.append(inputs[0].shape[1])):
        yield counts
