"""Holds one llama.cpp context, and answers a `Side`'s calls on standard input and output."""

import ctypes
import json
import statistics
import sys
import time
from pathlib import Path

import llama_cpp as llama
import numpy as np

from contexts import Sizes, load_model, make_context
from side import Settings
from state import repeat_state

CHUNK = 256  # tokens in a batch of the prompt


class Context:
    def __init__(self, model: str, room: int, threads: int, settings: Settings) -> None:
        loaded = load_model(Path(model))
        self._context = make_context(loaded, settings, Sizes(room, CHUNK, threads))
        self._memory = llama.llama_get_memory(self._context)
        self._vocabulary = llama.llama_vocab_n_tokens(llama.llama_model_get_vocab(loaded))
        self._random = np.random.default_rng(0)

    def fill(self, tokens: int) -> list[float]:
        """Reads one chunk and repeats its keys and values, as stock is slow to read more."""
        self._cut(0)
        self._decode(min(tokens, CHUNK))
        if tokens > CHUNK:
            size = llama.llama_state_seq_get_size(self._context, 0)
            saved = (ctypes.c_uint8 * size)()
            llama.llama_state_seq_get_data(self._context, saved, size, 0)
            state = repeat_state(bytes(saved), tokens // CHUNK)
            longer = (ctypes.c_uint8 * len(state)).from_buffer_copy(state)
            llama.llama_state_seq_set_data(self._context, longer, len(state), 0)
        if self._length() != tokens:
            raise RuntimeError(f"the cache holds {self._length()} tokens, and not {tokens}")
        return []

    def seconds(self, batch: int, steps: int) -> list[float]:
        """The median time of a step. The cache is then as it was."""
        length = self._length()
        times = []
        for _ in range(steps):
            start = time.perf_counter()
            self._decode(batch)
            times.append(time.perf_counter() - start)
        self._cut(length)
        return [statistics.median(times)]

    def logits(self, prompt: int, steps: int) -> list[float]:
        """After each chunk of a prompt, and after each of some single tokens."""
        self._cut(0)
        numbers = []
        for batch in [CHUNK] * (prompt // CHUNK) + [1] * steps:
            self._decode(batch)
            numbers += llama.llama_get_logits_ith(self._context, -1)[: self._vocabulary]
        return numbers

    def _length(self) -> int:
        return int(llama.llama_memory_seq_pos_max(self._memory, 0)) + 1

    def _cut(self, length: int) -> None:
        llama.llama_memory_seq_rm(self._memory, 0, length, -1)

    def _decode(self, count: int) -> None:
        tokens = (llama.llama_token * count)(*self._random.integers(self._vocabulary, size=count))
        if llama.llama_decode(self._context, llama.llama_batch_get_one(tokens, count)) != 0:
            raise RuntimeError("llama_decode failed")


def main() -> None:
    model, room, threads, settings = sys.argv[1:]
    context = Context(model, int(room), int(threads), Settings(**json.loads(settings)))
    for line in sys.stdin:
        method, *arguments = json.loads(line)
        print(json.dumps(getattr(context, method)(*arguments)), flush=True)


if __name__ == "__main__":
    main()
