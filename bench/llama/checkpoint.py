"""Reads the files of a Hugging Face model."""

import json
from pathlib import Path

import ml_dtypes  # noqa: F401 - it lets NumPy read bfloat16
import numpy as np
from safetensors.numpy import load_file


class Checkpoint:
    def __init__(self, folder: Path) -> None:
        self.config = json.loads((folder / "config.json").read_bytes())
        self.tokenizer = json.loads((folder / "tokenizer.json").read_bytes())
        weights = load_file(folder / "model.safetensors")
        self.weights = {name: array.astype(np.float32) for name, array in weights.items()}

    def tokens(self) -> list[str]:
        """In the order of their ids, without the added ones."""
        ids = self.tokenizer["model"]["vocab"]
        return sorted(ids, key=ids.get)
