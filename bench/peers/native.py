"""Drives a side that is written in C++, through the interface in native.hpp."""

import ctypes
import weakref
from functools import partial
from itertools import cycle

import numpy as np

from side import INSTALLED, Job, Side

SIZES = ["sequences", "query_heads", "kv_heads", "dim", "tokens", "capacity", "queries", "chain"]
SIZES += ["latent_dim"]
FLAGS = ["appends", "folded", "head_major"]


class NativeJob(ctypes.Structure):
    _fields_ = [
        *((name, ctypes.c_int64) for name in [*SIZES, "layers", "threads", "padding"]),
        *((name, ctypes.c_bool) for name in FLAGS),
        *((name, ctypes.c_char_p) for name in ["cache", "method"]),
        *((f"{name}_data", ctypes.c_void_p) for name in ["query", "key", "value", "output"]),
    ]


def prepare_native(job: Job, version: str) -> Side:
    library = ctypes.CDLL(str(INSTALLED / f"side_{job.config.library}.so"))
    library.side_isa.restype = ctypes.c_char_p
    library.side_create.restype = ctypes.c_void_p

    queries = np.array(job.inputs.queries)
    output = np.full((*queries.shape[:-1], job.workload.value_dim), np.nan, np.float32)
    arrays = [queries, job.inputs.keys, job.inputs.values, output]
    native = NativeJob(
        *(getattr(job.workload, name) for name in SIZES),
        job.layers,
        job.threads,
        job.config.padding,
        *(getattr(job.config, name) for name in FLAGS),
        job.config.cache.encode(),
        job.config.method.encode(),
        *(array.ctypes.data for array in arrays),
    )
    handle = ctypes.c_void_p(library.side_create(ctypes.byref(native)))
    layers = [ctypes.c_int64(layer) for layer in range(job.layers)]
    steps = [partial(library.side_step, handle, layer) for layer in layers]
    steps[-1]()
    library.side_fetch_output(handle, layers[-1])

    version = f"{version} ({library.side_isa().decode()})".lstrip()
    side = Side(version, output, cycle(steps), job.workload.chain)
    # The arrays are passed only to keep them alive.
    weakref.finalize(side, lambda _: library.side_destroy(handle), arrays)
    return side
