"""Writes tiny models of the families that have an indexer, with random f32 weights.

Stock's attention rounds differently from ours, which would change the scores of later layers. So
the first half of the residual stream is the token's alone: no layer writes it, it is large enough
to set the stream's norm, and it is all that queries and keys are made from. The logits are made
from the other half. A token's choice of keys then affects only its own logits.
"""

from collections.abc import Callable
from pathlib import Path

import gguf
import numpy as np

from models import save

VOCABULARY = 256
WIDTH, OWN = 128, 64  # of the stream, and of the token's own part
LARGE = 4096.0
HEADS, ROPE, RANK, FEED_FORWARD, EXPERTS = 16, 64, 64, 32, 2
INDEX_HEADS, INDEX_DIM = 32, 128
TOP = 24


class Writer:
    def __init__(self, path: Path, family: str, layers: int, top: int) -> None:
        self.file = gguf.GGUFWriter(path, family)
        self.random = np.random.default_rng(0)
        self.file.add_tokenizer_model("none")
        self.set(vocab_size=VOCABULARY, context_length=4096, block_count=layers)
        self.set(embedding_length=WIDTH, feed_forward_length=FEED_FORWARD)
        self.set("expert_", count=EXPERTS, used_count=EXPERTS, shared_count=1)
        self.set("expert_", feed_forward_length=FEED_FORWARD, weights_scale=1.0, weights_norm=True)
        self.set("rope.", dimension_count=ROPE)
        self.set("attention.", head_count=HEADS, head_count_kv=1, q_lora_rank=RANK)
        self.set("attention.", layer_norm_rms_epsilon=1e-6, layer_norm_epsilon=1e-6)
        self.set("attention.indexer.", head_count=INDEX_HEADS, key_length=INDEX_DIM, top_k=top)
        scales = np.where(np.arange(WIDTH) < OWN, LARGE, 0)
        self.add("token_embd.weight", self.normal(VOCABULARY, WIDTH) * scales)
        self.stream_norm("output_norm")
        self.matrix("output", VOCABULARY, WIDTH, columns=slice(OWN, None))

    def set(self, prefix: str = "", **settings: object) -> None:
        adders: dict[type, Callable[..., None]] = {
            int: self.file.add_uint32,
            float: self.file.add_float32,
            bool: self.file.add_bool,
            list: self.file.add_array,
        }
        for name, value in settings.items():
            adders[type(value)](f"{self.file.arch}.{prefix}{name}", value)

    def normal(self, *shape: int) -> np.ndarray:
        return self.random.standard_normal(shape)

    def add(self, name: str, numbers: np.ndarray) -> None:
        self.file.add_tensor(name, numbers.astype(np.float32))

    def matrix(
        self, name: str, *shape: int, rows: slice = slice(None), columns: slice = slice(None)
    ) -> None:
        """Only those rows and columns are not zero."""
        numbers = np.zeros(shape)
        part = numbers[..., rows, columns]
        part[...] = self.normal(*part.shape) / part.shape[-1] ** 0.5
        self.add(f"{name}.weight", numbers)

    def from_own(self, name: str, rows: int) -> None:
        self.matrix(name, rows, WIDTH, columns=slice(OWN))

    def to_stream(self, name: str, columns: int, *experts: int) -> None:
        self.matrix(name, *experts, WIDTH, columns, rows=slice(OWN, None))

    def norm(self, name: str, size: int) -> None:
        self.add(f"{name}.weight", np.ones(size))

    def stream_norm(self, name: str) -> None:
        """It brings both halves to the same size."""
        self.add(f"{name}.weight", np.where(np.arange(WIDTH) < OWN, 1, LARGE))

    def feed_forward(self, block: str, kind: str = "", *experts: int) -> None:
        """It is weak, so that the logits show what attention did."""
        for name in ("gate", "up"):
            numbers = self.normal(*experts, FEED_FORWARD, WIDTH) / WIDTH
            self.add(f"{block}.ffn_{name}{kind}.weight", numbers)
        self.to_stream(f"{block}.ffn_down{kind}", FEED_FORWARD, *experts)

    def start_layer(self, block: str, query_dim: int) -> None:
        self.stream_norm(f"{block}.attn_norm")
        self.stream_norm(f"{block}.ffn_norm")
        self.from_own(f"{block}.attn_q_a", RANK)
        self.norm(f"{block}.attn_q_a_norm", RANK)
        self.matrix(f"{block}.attn_q_b", HEADS * query_dim, RANK)

    def index_queries(self, block: str) -> None:
        self.from_own(f"{block}.indexer.proj", INDEX_HEADS)
        self.matrix(f"{block}.indexer.attn_q_b", INDEX_HEADS * INDEX_DIM, RANK)


def write_mla(path: Path, family: str, top: int) -> None:
    """DeepSeek V3.2 or GLM-5, whose second layer reuses the first one's choice."""
    layers, latent, plain, value = 3, 128, 32, 32
    writer = Writer(path, family, layers, top)
    writer.set(leading_dense_block_count=layers, expert_gating_func=2)
    writer.set("attention.", kv_lora_rank=latent, key_length=latent + ROPE, value_length=latent)
    writer.set("attention.", key_length_mla=plain + ROPE, value_length_mla=value)
    if family == "glm-dsa":
        writer.set("attention.indexer.", types=[True, False, True])
    for block in (f"blk.{layer}" for layer in range(layers)):
        writer.start_layer(block, plain + ROPE)
        writer.from_own(f"{block}.attn_kv_a_mqa", latent + ROPE)
        writer.norm(f"{block}.attn_kv_a_norm", latent)
        writer.add(f"{block}.attn_k_b.weight", writer.normal(HEADS, latent, plain) / latent**0.5)
        writer.matrix(f"{block}.attn_v_b", HEADS, value, latent)
        writer.to_stream(f"{block}.attn_output", HEADS * value)
        writer.feed_forward(block)
        writer.index_queries(block)
        writer.from_own(f"{block}.indexer.attn_k", INDEX_DIM)
        writer.norm(f"{block}.indexer.k_norm", INDEX_DIM)
        writer.add(f"{block}.indexer.k_norm.bias", writer.normal(INDEX_DIM) / 8)
    save(writer.file)


def write_v4(path: Path, family: str, top: int) -> None:
    """Every layer has a window. Two also choose among pools of 4, and one sees all pools of 128."""
    pools, groups, streams = [0, 4, 128, 4], 2, 4
    dim = 256  # llama.cpp divides by zero if it is the indexer's
    writer = Writer(path, family, len(pools), top)
    writer.set(expert_gating_func=4, hash_layer_count=0, swiglu_clamp_exp=[10.0] * len(pools))
    writer.set("attention.", key_length=dim, value_length=dim, sliding_window=32)
    writer.set("attention.", output_group_count=groups, output_lora_rank=RANK)
    writer.set("attention.", compress_ratios=pools, compress_rope_freq_base=1e5)
    writer.set("hyper_connection.", count=streams, sinkhorn_iterations=4, epsilon=1e-6)

    def mixer(name: str, outputs: int, scales: int) -> None:
        writer.matrix(f"{name}_fn", outputs, streams * WIDTH, columns=slice(OWN))
        writer.add(f"{name}_base.weight", writer.normal(outputs))
        writer.norm(f"{name}_scale", scales)

    def compressor(name: str, size: int, pool: int) -> None:
        width = 2 * size if pool == 4 else size  # those pools overlap
        writer.from_own(f"{name}_compressor_kv", width)
        writer.from_own(f"{name}_compressor_gate", width)
        writer.add(f"{name}_compressor_ape.weight", writer.normal(pool, width))
        writer.norm(f"{name}_compressor_norm", size)

    mixer("output_hc", streams, 1)
    for layer, pool in enumerate(pools):
        block = f"blk.{layer}"
        writer.start_layer(block, dim)
        writer.add(f"{block}.attn_sinks.weight", writer.normal(HEADS))
        writer.from_own(f"{block}.attn_kv", dim)
        writer.norm(f"{block}.attn_kv_a_norm", dim)
        writer.matrix(f"{block}.attn_output_a", groups * RANK, HEADS * dim // groups)
        writer.to_stream(f"{block}.attn_output_b", groups * RANK)
        for part in ("attn", "ffn"):
            mixer(f"{block}.hc_{part}", (2 + streams) * streams, 3)
        writer.from_own(f"{block}.ffn_gate_inp", EXPERTS)
        writer.add(f"{block}.exp_probs_b.bias", np.zeros(EXPERTS))
        writer.feed_forward(block, "_exps", EXPERTS)
        writer.feed_forward(block, "_shexp")
        if pool > 0:
            compressor(f"{block}.attn", dim, pool)
        if pool == 4:
            writer.index_queries(block)
            compressor(f"{block}.indexer", INDEX_DIM, pool)
    save(writer.file)


FAMILIES = {"deepseek32": write_mla, "glm-dsa": write_mla, "deepseek4": write_v4}


def write_sparse_model(family: str, folder: Path, top: int = TOP) -> Path:
    path = folder / f"{family}-{top}.gguf"
    FAMILIES[family](path, family, top)
    return path
