"""Loads a model in llama-cpp-python's llama.cpp, and makes its contexts."""

import sys
from dataclasses import dataclass
from pathlib import Path

import llama_cpp as llama

from ggml_api import TYPES
from side import Settings

ERROR_LEVEL = 4  # of ggml's log


@dataclass(frozen=True)
class Sizes:
    room: int  # in tokens, for all sequences
    batch: int = 512
    threads: int = 2
    sequences: int = 1
    is_unified: bool = True  # whether they share one stream of cells, as llama-server's do


def print_errors(level: int, text: bytes, _: object) -> None:
    if level == ERROR_LEVEL:
        sys.stderr.buffer.write(text)


LOG = llama.llama_log_callback(print_errors)


def load_model(path: Path) -> int:
    llama.llama_log_set(LOG, None)
    llama.llama_backend_init()
    return int(llama.llama_model_load_from_file(bytes(path), llama.llama_model_default_params()))


def make_context(model: int, settings: Settings, sizes: Sizes, watcher: object = None) -> int:
    """The watcher is llama.cpp's callback for each node of a graph."""
    parameters = llama.llama_context_default_params()
    if watcher is not None:
        parameters.cb_eval = watcher
    parameters.n_ctx = sizes.room
    parameters.n_batch = parameters.n_ubatch = sizes.batch
    parameters.n_threads = parameters.n_threads_batch = sizes.threads
    parameters.n_seq_max = sizes.sequences
    parameters.kv_unified = sizes.is_unified and sizes.sequences > 1
    parameters.type_k = TYPES[settings.keys]
    parameters.type_v = TYPES[settings.values]
    parameters.flash_attn_type = int(settings.flash)
    return int(llama.llama_init_from_model(model, parameters))
