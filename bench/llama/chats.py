"""Has a real model read a text in several ways, and saves its logits.

Usage: chats.py MODEL TEXT SETTINGS OUTPUT WAY...
"""

import ctypes
import json
import sys
from collections.abc import Callable
from pathlib import Path

import llama_cpp as llama
import numpy as np
from numpy.typing import NDArray

from contexts import Sizes, load_model, make_context
from side import Settings

APART = 1100  # tokens of the text, from the start of one chat to that of the next


class Chats:
    """One context. Each chat goes on through the text from a place of its own."""

    def __init__(
        self, model: int, text: list[int], settings: Settings, sizes: Sizes, watcher: object = None
    ) -> None:
        self._context = make_context(model, settings, sizes, watcher)
        self._memory = llama.llama_get_memory(self._context)
        self._vocabulary = llama.llama_vocab_n_tokens(llama.llama_model_get_vocab(model))
        self._text = text
        self.places = [APART * chat for chat in range(sizes.sequences)]
        self.logits: list[NDArray[np.float32]] = []

    def close(self) -> None:
        llama.llama_free(self._context)

    def length(self, chat: int) -> int:
        return int(llama.llama_memory_seq_pos_max(self._memory, chat)) + 1

    def read(self, counts: dict[int, int], scored: range = range(0)) -> None:
        """Runs one batch of `counts[chat]` tokens for each chat. Keeps the `scored` logits."""
        batch = llama.llama_batch_init(sum(counts.values()), 0, 1)
        for chat, count in counts.items():
            for position in range(self.length(chat), self.length(chat) + count):
                i = batch.n_tokens
                batch.token[i], batch.pos[i] = self._text[self.places[chat]], position
                batch.n_seq_id[i], batch.seq_id[i][0], batch.logits[i] = 1, chat, i in scored
                batch.n_tokens += 1
                self.places[chat] += 1
        if llama.llama_decode(self._context, batch) != 0:
            raise RuntimeError("llama_decode failed")
        llama.llama_batch_free(batch)
        for i in scored:
            row = llama.llama_get_logits_ith(self._context, i)
            self.logits.append(np.ctypeslib.as_array(row, (self._vocabulary,)).copy())

    def decode(self, chats: int, steps: int) -> None:
        """Scores a token of each of the first chats, so many times."""
        for _ in range(steps):
            self.read(dict.fromkeys(range(chats), 1), range(chats))

    def cut(self, chat: int, length: int) -> None:
        llama.llama_memory_seq_rm(self._memory, chat, length, -1)

    def shift(self, chat: int, dropped: range) -> None:
        llama.llama_memory_seq_rm(self._memory, chat, dropped.start, dropped.stop)
        llama.llama_memory_seq_add(self._memory, chat, dropped.stop, -1, -len(dropped))

    def save(self, chat: int) -> bytes:
        size = llama.llama_state_seq_get_size(self._context, chat)
        state = (ctypes.c_uint8 * size)()
        llama.llama_state_seq_get_data(self._context, state, size, chat)
        return bytes(state)

    def restore(self, chat: int, state: bytes) -> None:
        array = (ctypes.c_uint8 * len(state)).from_buffer_copy(state)
        if llama.llama_state_seq_set_data(self._context, array, len(state), chat) == 0:
            raise RuntimeError("llama.cpp did not restore the state")


Open = Callable[[Sizes], Chats]


def prompt(open_chats: Open) -> Chats:
    """2,048 tokens, of whose second half every other one is scored."""
    chats = open_chats(Sizes(2048))
    for batch in range(4):
        chats.read({0: 512}, range(0, 512 if batch >= 2 else 0, 2))
    return chats


def decoding(open_chats: Open) -> Chats:
    """256 single tokens after a prompt of 1,024."""
    chats = open_chats(Sizes(1280))
    for _ in range(2):
        chats.read({0: 512})
    chats.decode(1, 256)
    return chats


def crowd(open_chats: Open) -> Chats:
    """Four chats of 512 tokens wait for half of a fifth's prompt of 2,048, and then go on."""
    chats = open_chats(Sizes(5120, sequences=5))
    for chat in (0, 1, 2, 3, 4, 4):
        chats.read({chat: 512})
    for _ in range(32):
        chats.read({0: 1, 1: 1, 2: 1, 3: 1, 4: 32}, range(4))
    return chats


def restored(open_chats: Open) -> Chats:
    """A saved chat comes back, into the cells in which another has just been."""
    chats = open_chats(Sizes(512))
    chats.read({0: 200})
    state, place = chats.save(0), chats.places[0]
    chats.cut(0, 0)
    chats.read({0: 200})
    chats.restore(0, state)
    chats.places[0] = place
    chats.decode(1, 48)
    return chats


def shifted(open_chats: Open) -> Chats:
    """48 single tokens after a context shift has dropped half of a chat of 300."""
    chats = open_chats(Sizes(512))
    chats.read({0: 300})
    chats.shift(0, range(4, 150))
    chats.decode(1, 48)
    return chats


def rolled_back(open_chats: Open) -> Chats:
    """Two chats in streams of their own, whose drafts are rejected; then one starts anew."""
    chats = open_chats(Sizes(1024, sequences=2, is_unified=False))
    chats.read({0: 150, 1: 150})
    for _ in range(8):
        chats.places = [place + 500 for place in chats.places]
        chats.read({0: 6, 1: 6})
        chats.places = [place - 506 for place in chats.places]
        for chat in range(2):
            chats.cut(chat, chats.length(chat) - 6)
        chats.decode(2, 2)
    chats.cut(0, 0)
    chats.read({0: 140})
    chats.decode(2, 8)
    return chats


def two_contexts(open_chats: Open) -> Chats:
    """Two contexts take turns, after a third has been freed."""
    freed = open_chats(Sizes(256))
    freed.read({0: 100})
    freed.close()
    one, other = open_chats(Sizes(256)), open_chats(Sizes(256))
    one.places[0], other.places[0] = APART, 2 * APART
    for count in [100] + [1] * 24:
        for chats in (one, other):
            chats.read({0: count}, range(count - 1, count))
    other.close()
    one.logits += other.logits
    return one


WAYS = (prompt, decoding, crowd, restored, shifted, rolled_back, two_contexts)


def main() -> None:
    path, text_path, settings, output, *names = sys.argv[1:]
    model = load_model(Path(path))
    text = " ".join(Path(text_path).read_text().split()).encode()
    tokens = (llama.llama_token * len(text))()
    vocabulary = llama.llama_model_get_vocab(model)
    count = llama.llama_tokenize(vocabulary, text, len(text), tokens, len(text), False, False)

    def open_chats(sizes: Sizes) -> Chats:
        return Chats(model, tokens[:count], Settings(**json.loads(settings)), sizes)

    for way in WAYS:
        if way.__name__ in names:
            chats = way(open_chats)
            np.save(Path(output, way.__name__), np.stack(chats.logits))
            chats.close()


if __name__ == "__main__":
    main()
