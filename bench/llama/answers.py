"""Measures how far a cache type moves SmolLM2's answers. Start scripts/bench-llama.sh answers."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from convert_llama import convert_llama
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


def main() -> None:
    parser = argparse.ArgumentParser(prog="scripts/bench-llama.sh answers", description=__doc__)
    parser.add_argument("--caches", nargs="+", default=["q4_0"], metavar="TYPE")
    for path in ("--launcher", "--checkpoint"):
        parser.add_argument(path, type=Path, required=True, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    os.environ.setdefault("KVATTN_GGML_LOG", "quiet")

    ways = ["prompt", "decoding", "crowd", "restored", "shifted"]
    print("The KL divergence from an f32 cache, in millionths.\n")
    print("| Cache |", " | ".join(ways), "|\n|---|" + "--:|" * len(ways))
    with tempfile.TemporaryDirectory() as folder:
        model = Path(folder, "model.gguf")
        convert_llama(arguments.checkpoint, model)
        reference = answers(arguments.launcher, model, REFERENCE, ways)
        for cache in arguments.caches:
            for side, preloaded in [("stock", False), ("with kvattn", True)]:
                settings = Settings(cache, cache, preloaded=preloaded)
                found = divergences(reference, answers(arguments.launcher, model, settings, ways))
                cells = " | ".join(f"{1e6 * x:,.0f}" for x in found.values())
                print(f"| {cache}, {side} | {cells} |", flush=True)


if __name__ == "__main__":
    main()
