"""The functions of llama-cpp-python's ggml that the benchmarks of single nodes call."""

import ctypes
import functools
import sysconfig
from collections.abc import Callable
from ctypes import c_bool, c_char_p, c_float, c_int, c_int64, c_size_t, c_void_p
from pathlib import Path
from typing import Any, ClassVar

Pointer = int


class InitParams(ctypes.Structure):
    _fields_: ClassVar = [("bytes", c_size_t), ("buffer", c_void_p), ("no_alloc", c_bool)]


class Plan(ctypes.Structure):
    """The start of a ggml_cplan, and room for the rest."""

    _fields_: ClassVar = [("work_bytes", c_size_t), ("work", c_void_p), ("rest", c_void_p * 16)]


TYPES = {"f32": 0, "f16": 1, "q4_0": 2, "q4_1": 3, "q5_0": 6, "q5_1": 7, "q8_0": 8, "iq4_nl": 20}
TYPES |= {"i32": 26, "i64": 27, "bf16": 30, "f8_e4m3": 43}

P = c_void_p
SIGNATURES: dict[str, list[Any]] = {  # the result, and then the arguments
    "init": [P, InitParams],
    "free": [None, P],
    "row_size": [c_size_t, c_int, c_int64],
    "nbytes": [c_size_t, P],
    "op_desc": [c_char_p, P],
    "nrows": [c_int64, P],
    "get_data": [P, P],
    "quantize_chunk": [c_size_t, c_int, P, P, c_int64, c_int64, c_int64, P],
    "new_tensor_4d": [P, P, c_int, *[c_int64] * 4],
    "view_4d": [P, P, P, *[c_int64] * 4, *[c_size_t] * 4],
    "permute": [P, P, P, *[c_int] * 4],
    "dup": [P, P, P],
    "set_rows": [P, P, P, P, P],
    "flash_attn_ext": [P, P, P, P, P, P, *[c_float] * 3],
    "flash_attn_ext_rows": [P, P, P, P, P, P, P, *[c_float] * 3],
    "flash_attn_ext_set_n_kv_max": [None, P, c_int],
    "lightning_indexer": [P, P, P, P, P, P],
    "new_graph": [P, P],
    "build_forward_expand": [None, P, P],
    "graph_plan": [Plan, P, c_int, P],
    "graph_compute": [c_int, P, ctypes.POINTER(Plan)],
    "backend_init_by_type": [P, c_int, c_char_p],
    "backend_cpu_set_n_threads": [None, P, c_int],
    "backend_graph_compute": [c_int, P, P],
    "backend_free": [None, P],
}


@functools.cache
def function(name: str) -> Callable[..., Any]:
    folder = Path(sysconfig.get_path("platlib")) / "llama_cpp/lib"
    found = ctypes.CDLL(str(folder / "libggml.so"))[f"ggml_{name}"]
    found.restype, *found.argtypes = SIGNATURES[name]
    return found


def call(name: str, *arguments: object) -> Any:  # noqa: ANN401
    """Calls `ggml_name`."""
    return function(name)(*arguments)
