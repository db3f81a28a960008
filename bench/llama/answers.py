"""Measures how far a cache type moves a real model's answers, with kvattn and without."""

import json
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from side import Settings

# About 7,000 tokens of English that no change to the project alters.
TEXT = Path("/usr/share/common-licenses/GPL-3")
# Flash attention would round an f32 cache to f16.
REFERENCE = Settings("f32", "f32", flash=False)

Answers = dict[str, NDArray[np.float32]]


def normalized(logits: NDArray[np.float32]) -> NDArray[np.float32]:
    logits -= logits.max(axis=1, keepdims=True)
    logits -= np.log(np.exp(logits).sum(axis=1, keepdims=True))
    return logits


def answers(launcher: Path, model: Path, settings: Settings, ways: Sequence[str]) -> Answers:
    """The logarithms of the probabilities, for some of the ways in chats.py."""
    with tempfile.TemporaryDirectory() as folder:
        program = Path(__file__).with_name("chats.py")
        command = [sys.executable, "-B", program, model, TEXT, json.dumps(asdict(settings)), folder]
        subprocess.run([launcher] * settings.preloaded + [*map(str, command), *ways], check=True)
        return {way: normalized(np.load(Path(folder, f"{way}.npy"))) for way in ways}


def divergences(reference: Answers, other: Answers) -> dict[str, float]:
    """The mean KL divergence of each way."""
    return {
        way: float(np.mean(np.sum(np.exp(x) * (x - other[way]), axis=1, dtype=np.float64)))
        for way, x in reference.items()
    }
