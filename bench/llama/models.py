"""Writes Llama models with random q4_0 weights, which run as fast as trained ones."""

from dataclasses import dataclass
from pathlib import Path

import gguf
import numpy as np

LAYERS = 2
QUERY_HEADS = 32
KV_HEADS = 8
HEAD_DIM = 128


@dataclass(frozen=True)
class Shape:
    name: str
    width: int
    feed_forward: int
    vocabulary: int


# Two of its 32 layers, and as small a share of its vocabulary, so that the proportions hold.
LLAMA3_8B = Shape("llama3-8b", width=4096, feed_forward=14336, vocabulary=8192)
NARROW = Shape("narrow", width=256, feed_forward=256, vocabulary=256)


def write_random_model(shape: Shape, folder: Path) -> Path:
    """Returns the file, which it writes only if it is missing."""
    path = folder / f"{shape.name}.gguf"
    if path.exists():
        return path
    folder.mkdir(parents=True, exist_ok=True)
    writer = gguf.GGUFWriter(path.with_suffix(".part"), "llama")
    writer.add_tokenizer_model("none")
    writer.add_vocab_size(shape.vocabulary)
    writer.add_context_length(131072)
    writer.add_block_count(LAYERS)
    writer.add_embedding_length(shape.width)
    writer.add_feed_forward_length(shape.feed_forward)
    writer.add_head_count(QUERY_HEADS)
    writer.add_head_count_kv(KV_HEADS)
    writer.add_key_length(HEAD_DIM)
    writer.add_value_length(HEAD_DIM)
    writer.add_rope_dimension_count(HEAD_DIM)
    writer.add_layer_norm_rms_eps(1e-5)
    random = np.random.default_rng(0)

    def add_matrix(name: str, rows: int, columns: int) -> None:
        # A block is an f16 scale and 32 codes. The codes -7 to 7 have no mean, and deviate by 4.3.
        codes = random.integers(1, 16, (2, rows, columns // 32, 18), dtype=np.uint8)
        blocks = codes[0] | codes[1] << 4
        blocks[:, :, :2] = np.array([1 / (4.3 * columns**0.5)], np.float16).view(np.uint8)
        writer.add_tensor(
            f"{name}.weight", blocks.reshape(rows, -1), raw_dtype=gguf.GGMLQuantizationType.Q4_0
        )

    def add_norm(name: str) -> None:
        writer.add_tensor(f"{name}.weight", np.ones(shape.width, np.float32))

    add_matrix("token_embd", shape.vocabulary, shape.width)
    add_matrix("output", shape.vocabulary, shape.width)
    add_norm("output_norm")
    for layer in range(LAYERS):
        add_norm(f"blk.{layer}.attn_norm")
        add_norm(f"blk.{layer}.ffn_norm")
        for name, rows, columns in [
            ("attn_q", QUERY_HEADS * HEAD_DIM, shape.width),
            ("attn_k", KV_HEADS * HEAD_DIM, shape.width),
            ("attn_v", KV_HEADS * HEAD_DIM, shape.width),
            ("attn_output", shape.width, QUERY_HEADS * HEAD_DIM),
            ("ffn_gate", shape.feed_forward, shape.width),
            ("ffn_up", shape.feed_forward, shape.width),
            ("ffn_down", shape.width, shape.feed_forward),
        ]:
            add_matrix(f"blk.{layer}.{name}", rows, columns)
    save(writer)
    return path.with_suffix(".part").rename(path)


def save(writer: gguf.GGUFWriter) -> None:
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
