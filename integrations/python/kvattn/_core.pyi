import os
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Literal, Self, SupportsIndex, TypedDict, TypeVar, Unpack, final, overload

import numpy as np
from numpy.typing import NDArray

from ._arguments import (
    Batch,
    Integers,
    PageBytes,
    PagedView,
    PromptInfo,
    Request,
    Selection,
    TokenMark,
    View,
)
from ._config import CacheConfig
from ._tensors import Tensor

__version__: str

_T = TypeVar("_T", bound=Tensor)
_R = TypeVar("_R")
_Arithmetic = Literal["fast", "exact", "relaxed"]
_Batch = Batch | SupportsIndex | Request | Iterable[SupportsIndex | Request]
_Config = CacheConfig | str | None
_Path = str | bytes | os.PathLike[str] | os.PathLike[bytes]

class _Cache:
    @property
    def heads(self) -> int: ...
    @property
    def key_dim(self) -> int: ...
    @property
    def value_dim(self) -> int: ...
    @property
    def config(self) -> CacheConfig: ...
    @property
    def bytes(self) -> int: ...
    @property
    def sequences(self) -> int: ...
    def append(self, batch: _Batch, keys: Tensor, values: Tensor | None = None) -> None: ...
    def can_append(self, batch: _Batch, tokens: int = 1) -> bool: ...
    def chunk_size(self, sequence: int, tokens: int) -> int: ...
    def length(self, sequence: int = 0) -> int: ...
    @overload
    def read(
        self, sequence: int = 0, first: int = 0, end: int | None = None, *, out: None = None
    ) -> tuple[NDArray[np.float32], NDArray[np.float32]]: ...
    @overload
    def read(
        self, sequence: int = 0, first: int = 0, end: int | None = None, *, out: tuple[_T, _T]
    ) -> tuple[_T, _T]: ...
    def truncate(self, sequence: int, length: int) -> None: ...
    def can_truncate(self, sequence: int, length: int) -> bool: ...
    def erase(self, sequence: int, first: int, end: int) -> None: ...
    def can_erase(self, sequence: int, first: int, end: int) -> bool: ...
    def keep(self, sequence: int, first: int, positions: Integers) -> None: ...
    def can_keep(self, sequence: int, first: int, positions: Integers) -> bool: ...
    def shrink(self) -> None: ...
    def clone(self) -> Self: ...

@final
class DenseCache(_Cache):
    def __init__(
        self,
        config: _Config = None,
        *,
        heads: int,
        key_dim: int,
        value_dim: int | None = None,
        capacity: int,
        sequences: int = 1,
        huge_pages: bool = True,
    ) -> None: ...
    @property
    def capacity(self) -> int: ...
    def grow(self, capacity: int) -> None: ...

@final
class PagedCache(_Cache):
    def __init__(
        self,
        config: _Config = None,
        *,
        heads: int,
        key_dim: int,
        value_dim: int | None = None,
        pages: int,
        page_size: int = 64,
        window: int | None = None,
        keep_first: int = 0,
        slack: int = 0,
        huge_pages: bool = True,
    ) -> None: ...
    @property
    def pages(self) -> int: ...
    @property
    def free_pages(self) -> int: ...
    @property
    def shared_pages(self) -> int: ...
    @property
    def page_size(self) -> int: ...
    @property
    def window(self) -> int: ...
    @property
    def keep_first(self) -> int: ...
    @property
    def slack(self) -> int: ...
    def __contains__(self, sequence: int) -> bool: ...
    def create(self, sequence: int) -> None: ...
    def release(self, sequence: int) -> None: ...
    def fork(self, source: int, target: int) -> None: ...
    def reorder(self, sequences: Integers, parents: Integers) -> None: ...
    def trim(self, sequence: int) -> None: ...
    def grow(self, pages: int) -> None: ...
    def pages_needed(self, batch: _Batch, tokens: int = 1) -> int: ...
    def pages_held(self, sequence: int) -> int: ...

class _Options(TypedDict, total=False):
    scale: float | None
    causal: bool
    window: int | None
    lookahead: int | None
    keep_first: int | None
    softcap: float | None
    alibi_slopes: Sequence[float] | Tensor | None
    sinks: Sequence[float] | Tensor | None
    bias: Tensor | None
    selection: Selection | None
    arithmetic: _Arithmetic
    accept_coded_past: bool
    sample_below: float | None

class _IndexerOptions(TypedDict, total=False):
    scale: float
    causal: bool
    pool: int | None
    lists: int
    relu: bool
    bias: Tensor | None
    arithmetic: _Arithmetic

@final
class LayerSpec:
    @property
    def config(self) -> CacheConfig | None: ...
    def with_index(self, config: _Config = None, *, key_dim: int, pool: int = 1) -> LayerSpec: ...

def layer_spec(
    config: _Config = None,
    *,
    heads: int,
    key_dim: int,
    value_dim: int | None = None,
    window: int | None = None,
    keep_first: int = 0,
    slack: int = 0,
) -> LayerSpec: ...
def reader_spec(owner: int) -> LayerSpec: ...
def state_spec(bytes: int) -> LayerSpec: ...

@final
class StepIndex: ...

@final
class Step:
    @overload
    def attend(
        self,
        layer: int,
        keys: Tensor | None,
        values: Tensor | None,
        queries: _T,
        *,
        out: None = None,
        return_lse: Literal[False] = False,
        **options: Unpack[_Options],
    ) -> _T: ...
    @overload
    def attend(
        self,
        layer: int,
        keys: Tensor | None,
        values: Tensor | None,
        queries: Tensor,
        *,
        out: _T,
        return_lse: Literal[False] = False,
        **options: Unpack[_Options],
    ) -> _T: ...
    @overload
    def attend(
        self,
        layer: int,
        keys: Tensor | None,
        values: Tensor | None,
        queries: Tensor,
        *,
        out: Tensor | None = None,
        return_lse: bool,
        **options: Unpack[_Options],
    ) -> Any: ...  # noqa: ANN401
    @overload
    def attend_with(
        self,
        batch: _Batch,
        layer: int,
        keys: Tensor | None,
        values: Tensor | None,
        queries: _T,
        *,
        out: None = None,
        return_lse: Literal[False] = False,
        **options: Unpack[_Options],
    ) -> _T: ...
    @overload
    def attend_with(
        self,
        batch: _Batch,
        layer: int,
        keys: Tensor | None,
        values: Tensor | None,
        queries: Tensor,
        *,
        out: _T,
        return_lse: Literal[False] = False,
        **options: Unpack[_Options],
    ) -> _T: ...
    @overload
    def attend_with(
        self,
        batch: _Batch,
        layer: int,
        keys: Tensor | None,
        values: Tensor | None,
        queries: Tensor,
        *,
        out: Tensor | None = None,
        return_lse: bool,
        **options: Unpack[_Options],
    ) -> Any: ...  # noqa: ANN401
    def append(self, layer: int, keys: Tensor, values: Tensor | None = None) -> None: ...
    def append_index(self, layer: int, keys: Tensor) -> None: ...
    def index(self, layer: int) -> StepIndex: ...
    def state(self, layer: int, sequence: int) -> NDArray[np.uint8]: ...
    def keep(self, sequence: int, first: int, positions: Integers) -> None: ...
    def commit(self) -> None: ...
    def undo(self) -> None: ...
    @property
    def is_open(self) -> bool: ...
    def __enter__(self) -> Self: ...
    def __exit__(self, *error: object) -> None: ...

@final
class ModelCache:
    def __init__(
        self,
        layers: Iterable[LayerSpec],
        bytes: int,
        *,
        checkpoint_every: int = 1024,
        huge_pages: bool = True,
    ) -> None: ...
    @staticmethod
    def bytes_for(layers: Iterable[LayerSpec], tokens: int, step: int = 512) -> int: ...
    @property
    def layers(self) -> int: ...
    @property
    def bytes(self) -> int: ...
    @property
    def sequences(self) -> int: ...
    @property
    def prefixes(self) -> int: ...
    def bytes_used(self) -> int: ...
    def bytes_live(self) -> int: ...
    def __contains__(self, sequence: int) -> bool: ...
    def length(self, sequence: int) -> int: ...
    def create(
        self,
        sequence: int,
        prompt: Integers | None = None,
        *,
        scope: int = 0,
        marks: Iterable[TokenMark] | None = None,
    ) -> int: ...
    def reusable(
        self, prompt: Integers, *, scope: int = 0, marks: Iterable[TokenMark] | None = None
    ) -> int: ...
    def mark(self, sequence: int, mark: TokenMark) -> None: ...
    def fork(self, source: int, target: int) -> None: ...
    def release(self, sequence: int) -> None: ...
    def checkpoint(self, sequence: int) -> bool: ...
    def drop_prefixes(self) -> None: ...
    def step_size(self, sequence: int, ids: Integers) -> int: ...
    def begin(self, batch: _Batch, ids: Integers | Sequence[Integers]) -> Step: ...
    def can_begin(
        self, batch: _Batch, ids: Integers | Sequence[Integers] | None = None
    ) -> bool: ...
    def truncate(self, sequence: int, length: int) -> None: ...
    def can_truncate(self, sequence: int, length: int) -> bool: ...
    def erase(self, sequence: int, first: int, end: int) -> None: ...
    def can_erase(self, sequence: int, first: int, end: int) -> bool: ...
    def keep(self, sequence: int, first: int, positions: Integers) -> None: ...
    def can_keep(self, sequence: int, first: int, positions: Integers) -> bool: ...
    def copy_to(self, layer: int, sequence: int, target: _Cache, target_sequence: int) -> None: ...
    @overload
    def read(
        self, layer: int, sequence: int, first: int = 0, end: int | None = None, *, out: None = None
    ) -> tuple[NDArray[np.float32], NDArray[np.float32]]: ...
    @overload
    def read(
        self,
        layer: int,
        sequence: int,
        first: int = 0,
        end: int | None = None,
        *,
        out: tuple[_T, _T],
    ) -> tuple[_T, _T]: ...
    @overload
    def read_index(
        self, layer: int, sequence: int, first: int = 0, end: int | None = None, *, out: None = None
    ) -> NDArray[np.float32]: ...
    @overload
    def read_index(
        self, layer: int, sequence: int, first: int = 0, end: int | None = None, *, out: _T
    ) -> _T: ...

# An lse is float32, whatever the type of the outputs.
@overload
def attend(
    cache: _Cache | View | PagedView,
    batch: _Batch,
    queries: _T,
    *,
    out: None = None,
    return_lse: Literal[False] = False,
    **options: Unpack[_Options],
) -> _T: ...
@overload
def attend(
    cache: _Cache | View | PagedView,
    batch: _Batch,
    queries: Tensor,
    *,
    out: _T,
    return_lse: Literal[False] = False,
    **options: Unpack[_Options],
) -> _T: ...
@overload
def attend(
    cache: _Cache | View | PagedView,
    batch: _Batch,
    queries: _T,
    *,
    out: None = None,
    return_lse: Literal[True],
    **options: Unpack[_Options],
) -> tuple[_T, Any]: ...
@overload
def attend(
    cache: _Cache | View | PagedView,
    batch: _Batch,
    queries: Tensor,
    *,
    out: _T,
    return_lse: Literal[True],
    **options: Unpack[_Options],
) -> tuple[_T, Any]: ...
@overload
def attend(
    cache: _Cache | View | PagedView,
    batch: _Batch,
    queries: Tensor,
    *,
    out: Tensor | None = None,
    return_lse: bool,
    **options: Unpack[_Options],
) -> Any: ...  # noqa: ANN401
@overload
def append_and_attend(
    cache: _Cache,
    batch: _Batch,
    keys: Tensor,
    values: Tensor | None,
    queries: _T,
    *,
    out: None = None,
    return_lse: Literal[False] = False,
    **options: Unpack[_Options],
) -> _T: ...
@overload
def append_and_attend(
    cache: _Cache,
    batch: _Batch,
    keys: Tensor,
    values: Tensor | None,
    queries: Tensor,
    *,
    out: _T,
    return_lse: Literal[False] = False,
    **options: Unpack[_Options],
) -> _T: ...
@overload
def append_and_attend(
    cache: _Cache,
    batch: _Batch,
    keys: Tensor,
    values: Tensor | None,
    queries: Tensor,
    *,
    out: Tensor | None = None,
    return_lse: bool,
    **options: Unpack[_Options],
) -> Any: ...  # noqa: ANN401
@overload
def merge(
    parts: Iterable[tuple[_T, Tensor]], *, out: _T | None = None, return_lse: Literal[False] = False
) -> _T: ...
@overload
def merge(
    parts: Iterable[tuple[_T, Tensor]], *, out: _T | None = None, return_lse: Literal[True]
) -> tuple[_T, Any]: ...
def select_keys(
    source: _Cache | View | PagedView | StepIndex,
    batch: _Batch,
    queries: Tensor,
    head_weights: Tensor | None = None,
    *,
    count: int,
    block: int = 1,
    keep_first: int = 0,
    keep_last: int = 0,
    unfinished: bool = False,
    **options: Unpack[_IndexerOptions],
) -> Selection: ...
@overload
def score_keys(
    source: _Cache | View | PagedView | StepIndex,
    batch: _Batch,
    queries: Tensor,
    head_weights: Tensor | None = None,
    *,
    out: _T,
    **options: Unpack[_IndexerOptions],
) -> _T: ...
@overload
def score_keys(
    source: _Cache | View | PagedView | StepIndex,
    batch: _Batch,
    queries: Tensor,
    head_weights: Tensor | None = None,
    *,
    out: None = None,
    **options: Unpack[_IndexerOptions],
) -> Any: ...  # noqa: ANN401
def save_prompt(
    path: _Path,
    layers: Iterable[_Cache] | ModelCache,
    sequence: int = 0,
    *,
    model: str = "",
    tokens: Integers | None = None,
    fingerprint: int = 0,
) -> None: ...
def load_prompt(
    path: _Path,
    layers: Iterable[_Cache] | ModelCache,
    sequence: int = 0,
    *,
    model: str = "",
    match: Integers | None = None,
    fingerprint: int = 0,
) -> PromptInfo: ...
def copy_sequence(
    source: _Cache | View | PagedView, source_sequence: int, target: _Cache, target_sequence: int
) -> None: ...
def can_copy_sequence(
    source: _Cache | View | PagedView, source_sequence: int, target: _Cache, target_sequence: int
) -> bool: ...
def get_num_threads() -> int: ...
def set_num_threads(threads: int | None) -> None: ...
def isa() -> str: ...
def _call_unwatched(function: Callable[..., _R], arguments: dict[str, Any]) -> _R: ...
def _checksum(tensors: Iterable[Tensor]) -> int: ...
def _config_text(config: _Config) -> str: ...
def _resolve_config(
    config: _Config, defaults: _Config, heads: int, key_dim: int, value_dim: int | None
) -> str: ...
def page_bytes(
    config: _Config = None,
    *,
    heads: int,
    key_dim: int,
    value_dim: int | None = None,
    page_size: int,
) -> PageBytes: ...
def paged_view(
    config: _Config,
    keys: Tensor,
    values: Tensor | None,
    *,
    heads: int,
    key_dim: int,
    value_dim: int | None = None,
    page_size: int,
) -> PagedView: ...
def write(
    view: View | PagedView, batch: _Batch, keys: Tensor, values: Tensor | None = None
) -> None: ...
