"""A ggml graph of some layers' attention, as llama.cpp makes it, which runs with kvattn or without.

Run under kvattn-ggml, a backend takes kvattn's way, and a direct call of ggml is stock.
"""

import ctypes
import functools
import time
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from ggml_api import TYPES, InitParams, Pointer, call

PADDING = 256  # of llama.cpp's masks


@dataclass(frozen=True)
class Heads:
    query: int
    kv: int
    dim: int


@dataclass(frozen=True)
class Cells:
    """Where a batch's keys lie, and which of them each query sees."""

    visible: NDArray[np.bool_]  # [sequence][head or 1][query][column]
    room: int  # the rows of each stream
    lists: NDArray[np.int32] | None = None  # [sequence][column]; all then share one stream
    written: NDArray[np.int64] | None = None  # the rows that the batch writes first
    is_computed: bool = False  # whether a node of the graph makes the mask


def causal(lengths: list[int], queries: int) -> NDArray[np.bool_]:
    """What the last `queries` tokens of each sequence see, as in `Cells.visible`."""
    columns = np.arange(-(-max(lengths) // PADDING) * PADDING)
    ends = np.array(lengths)[:, None, None, None] - np.arange(queries)[::-1, None]
    return np.asarray(columns < ends)


@functools.cache
def normal_numbers() -> NDArray[np.float32]:
    return np.random.default_rng(0).standard_normal(1 << 20, np.float32)


def bytes_of(tensor: Pointer) -> NDArray[np.uint8]:
    array = (ctypes.c_uint8 * call("nbytes", tensor)).from_address(call("get_data", tensor))
    return np.frombuffer(array, np.uint8)


class Model:
    """The caches of some layers, and a backend. Leaving its `with` block frees them."""

    def __init__(
        self, heads: Heads, types: tuple[str, ...], rows: int, layers: int, threads: int
    ) -> None:
        self.heads, self.types, self.threads = heads, types, threads
        self.context = call("init", InitParams(1 << 33, None, False))
        self.backend = call("backend_init_by_type", 0, None)
        call("backend_cpu_set_n_threads", self.backend, threads)
        shape = (heads.kv * heads.dim, rows)
        self.caches = [[self.random(name, *shape) for name in types] for _ in range(layers)]

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        call("backend_free", self.backend)
        call("free", self.context)

    def new(self, name: str, *lengths: int) -> Pointer:
        lengths = (*lengths, 1, 1, 1)[:4]
        return int(call("new_tensor_4d", self.context, TYPES[name], *lengths))

    def holding(self, name: str, array: NDArray[Any]) -> Pointer:
        tensor = self.new(name, *array.shape[::-1])
        bytes_of(tensor)[:] = np.frombuffer(array.tobytes(), np.uint8)
        return tensor

    def mask(self, visible: NDArray[np.bool_]) -> Pointer:
        return self.holding("f16", np.where(visible, np.float16(0), np.float16(-np.inf)))

    def random(self, name: str, *lengths: int) -> Pointer:
        tensor = self.new(name, *lengths)
        numbers = normal_numbers()
        some = np.empty(call("row_size", TYPES[name], len(numbers)), np.uint8)
        pointers = (numbers.ctypes.data, some.ctypes.data)
        call("quantize_chunk", TYPES[name], *pointers, 0, 1, len(numbers), None)
        bytes_of(tensor)[:] = np.resize(some, len(bytes_of(tensor)))
        return tensor


class Nodes:
    """A graph of `nodes`, in their order, which stands for `layers` layers."""

    def __init__(self, model: Model, nodes: list[Pointer], layers: int) -> None:
        self._model, self._layers, self._output = model, layers, nodes[-1]
        self._graph = call("new_graph", model.context)
        for node in nodes:
            call("build_forward_expand", self._graph, node)
        self._plan = call("graph_plan", self._graph, model.threads, None)
        self._work = np.empty(self._plan.work_bytes + 1, np.uint8)
        self._plan.work = self._work.ctypes.data

    def seconds(self, stock: bool = False) -> float:
        """Runs the graph, and returns the time for one layer."""
        start = time.perf_counter()
        if stock:
            status = call("graph_compute", self._graph, self._plan)
        else:
            status = call("backend_graph_compute", self._model.backend, self._graph)
        if status != 0:
            raise RuntimeError(f"the graph ended with status {status}")
        return (time.perf_counter() - start) / self._layers

    def output(self) -> NDArray[np.float32]:
        return bytes_of(self._output).view(np.float32).copy()


class Graph(Nodes):
    """A node of flash attention for each of a model's layers, after any writes to its cache."""

    def __init__(self, model: Model, cells: Cells, writes_elsewhere: bool = False) -> None:
        """Rows that are written elsewhere cost as much, and get no exact copies."""
        self._model, self._cells = model, cells
        sequences, _, queries, _ = cells.visible.shape
        heads = model.heads
        mask = model.mask(cells.visible)
        lists = None if cells.lists is None else model.holding("i32", cells.lists)
        all_queries = model.random("f32", heads.dim, heads.query, queries, sequences)
        nodes: list[Pointer] = []
        for cache in model.caches:
            if cells.written is not None:
                nodes += self._writes(cache, writes_elsewhere)
            sides = [self._view(*side) for side in zip(cache, model.types, strict=True)]
            inputs = [call("permute", model.context, x, 0, 2, 1, 3) for x in [all_queries, *sides]]
            inputs.append(call("dup", model.context, mask) if cells.is_computed else mask)
            name, inputs = ("ext", inputs) if lists is None else ("ext_rows", [*inputs, lists])
            nodes.append(call(f"flash_attn_{name}", model.context, *inputs, heads.dim**-0.5, 0, 0))
        super().__init__(model, nodes, len(model.caches))

    def _writes(self, cache: list[Pointer], elsewhere: bool) -> Iterator[Pointer]:
        model, rows = self._model, self._cells.written
        assert rows is not None
        width = model.heads.kv * model.heads.dim
        indices = model.holding("i64", np.arange(len(rows)) if elsewhere else rows)
        for side, name in zip(cache, model.types, strict=True):
            target = model.new(name, width, len(rows)) if elsewhere else side
            numbers = model.random("f32", width, len(rows))
            yield call("set_rows", model.context, target, numbers, indices)

    def _view(self, side: Pointer, name: str) -> Pointer:
        heads, cells = self._model.heads, self._cells
        sequences, _, _, columns = cells.visible.shape
        tokens, streams = (columns, sequences) if cells.lists is None else (cells.room, 1)
        head = call("row_size", TYPES[name], heads.dim)
        strides = (head, heads.kv * head, cells.room * heads.kv * head)
        lengths = (heads.dim, heads.kv, tokens, streams)
        return int(call("view_4d", self._model.context, side, *lengths, *strides, 0))
