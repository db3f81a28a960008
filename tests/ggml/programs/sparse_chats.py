"""Has a tiny model read two chats, in prompts and in single tokens, and gives every token's logits.

Usage: sparse_chats.py MODEL SETTINGS unified|apart OUTPUT

The output has the logits of whole graphs. It also has each indexer's scores, from a second reading
in which llama.cpp stops there.
"""

import json
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path

import llama_cpp as llama
import numpy as np

from attention_graph import bytes_of
from chats import Chats
from contexts import Sizes, load_model
from ggml_api import call
from side import Settings
from sparse_models import VOCABULARY

PROMPT = 200
BATCHES = [{0: PROMPT}, {1: 130}, {0: 70, 1: 70}, *[{0: 1, 1: 1}] * 12, *[{0: 1}] * 12, {1: 3}]

Watch = Callable[[np.ndarray], None]


def read_chats(
    path: Path, settings: Settings, cells: str, watch: Watch | None = None
) -> np.ndarray:
    """`watch` gets the [token][key] scores of each indexer in turn, and may change them."""

    def on_node(node: int, asks: bool, _: object) -> bool:
        if asks:
            return call("op_desc", node) == b"LIGHTNING_INDEXER"
        watch(bytes_of(node).view(np.float32).reshape(call("nrows", node), -1))
        return True

    watcher = watch and llama.ggml_backend_sched_eval_callback(on_node)
    model = load_model(path)
    text = np.random.default_rng(0).integers(VOCABULARY, size=2000).tolist()
    sizes = Sizes(1024, 256, sequences=2, is_unified=cells == "unified")
    chats = Chats(model, text, settings, sizes, watcher)
    for batch in BATCHES:
        chats.read(batch, range(sum(batch.values())))
    chats.close()
    llama.llama_model_free(model)
    return np.stack(chats.logits)


def main() -> None:
    path, settings, cells, output = sys.argv[1:]
    read = partial(read_chats, Path(path), Settings(**json.loads(settings)), cells)
    scores = []
    read(lambda each: scores.append(each.copy()))
    np.savez(output, read(), *scores)


if __name__ == "__main__":
    main()
