"""Converts Whisper to whisper.cpp's format: sizes, mel filters, tokens, and then tensors."""

import struct
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from checkpoint import Checkpoint

SIZES = """vocab_size max_source_positions d_model encoder_attention_heads encoder_layers
    max_target_positions d_model decoder_attention_heads decoder_layers num_mel_bins""".split()

# From transformers' names to whisper.cpp's, applied in this order.
RENAMES = {
    "model.": "",
    ".layers.": ".blocks.",
    ".self_attn": ".attn",
    ".encoder_attn": ".cross_attn",
    ".q_proj": ".query",
    ".k_proj": ".key",
    ".v_proj": ".value",
    ".out_proj": ".out",
    ".fc1": ".mlp.0",
    ".fc2": ".mlp.2",
    "final_layer_norm": "mlp_ln",
    "encoder.layer_norm": "encoder.ln_post",
    "layer_norm": "ln",
    "embed_tokens": "token_embedding",
    "embed_positions.weight": "positional_embedding",
}


def mel_filters(bands: int) -> NDArray[np.float32]:
    """Triangles of equal area, on Slaney's scale, which is linear up to 15 mels or 1 kHz."""
    step = np.log(6.4) / 27
    mels = np.linspace(0, 15 + np.log(8) / step, bands + 2)
    corners = np.where(mels < 15, mels * 1000 / 15, 1000 * np.exp(step * (mels - 15)))
    hertz = np.linspace(0, 8000, 201)
    triangles = [corners[band : band + 3] for band in range(bands)]
    rows = [np.interp(hertz, one, [0, 2 / (one[2] - one[0]), 0]) for one in triangles]
    return np.array(rows, np.float32)


def token_bytes(token: str) -> bytes:
    """A token spells the bytes that are not printable as the characters from 256 on."""
    unprintable = [*range(33), *range(127, 161), 173]
    return bytes(code if code < 256 else unprintable[code - 256] for code in map(ord, token))


def integers(*numbers: int) -> bytes:
    return struct.pack(f"<{len(numbers)}i", *numbers)


def convert_whisper(folder: Path, path: Path) -> None:
    model = Checkpoint(folder)
    filters = mel_filters(model.config["num_mel_bins"])
    tokens = [token_bytes(token) for token in model.tokens()]
    parts = [b"lmgg", integers(*(model.config[size] for size in SIZES), 1)]  # 1 stands for f16
    parts += [integers(*filters.shape), filters.tobytes(), integers(len(tokens))]
    parts += [integers(len(token)) + token for token in tokens]
    for name, array in model.weights.items():
        for old, new in RENAMES.items():
            name = name.replace(old, new)
        is_half = array.ndim > 1 and "positional" not in name
        shape = (1, len(array)) if "conv" in name and array.ndim == 1 else array.shape[::-1]
        parts += [integers(len(shape), len(name), is_half, *shape), name.encode()]
        parts.append(array.astype(np.float16 if is_half else np.float32).tobytes())
    path.write_bytes(b"".join(parts))
