"""Converts SmolLM2 for llama.cpp, whose packages bring no converter."""

from pathlib import Path

import gguf
import numpy as np

from checkpoint import Checkpoint
from models import save


def convert_llama(folder: Path, path: Path) -> None:
    model = Checkpoint(folder)
    config = model.config
    heads, layers = config["num_attention_heads"], config["num_hidden_layers"]
    dim = config["hidden_size"] // heads
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_block_count(layers)
    writer.add_head_count(heads)
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_rope_dimension_count(dim)
    writer.add_rope_freq_base(config["rope_theta"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])

    tokens = model.tokens()
    special = {token["content"] for token in model.tokenizer["added_tokens"]}
    kinds = [gguf.TokenType.CONTROL if one in special else gguf.TokenType.NORMAL for one in tokens]
    merges = model.tokenizer["model"]["merges"]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(tokens)
    writer.add_token_types(kinds)
    writer.add_token_merges([one if isinstance(one, str) else " ".join(one) for one in merges])
    writer.add_bos_token_id(config["bos_token_id"])
    writer.add_eos_token_id(config["eos_token_id"])
    writer.add_add_bos_token(False)

    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, layers)
    for name, array in model.weights.items():
        if name.endswith(("q_proj.weight", "k_proj.weight")):
            # llama.cpp rotates adjacent dims together, and transformers the two halves of a head.
            halves = array.reshape(-1, 2, dim // 2, array.shape[1])
            array = halves.transpose(0, 2, 1, 3).reshape(array.shape)
        writer.add_tensor(
            names.get_name(name, try_suffixes=[".weight"]), np.ascontiguousarray(array)
        )
    save(writer)
