"""What a sparse layer stores beside its keys and values: index keys, or compressed tokens."""

import contextlib
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from .. import ArgumentError, CacheConfig, PagedCache, StepIndex
from ._followed import Source
from ._lazy import CPU
from ._rows import PAGE, PRECISIONS, Form, fork_sequences
from ._stored import COPIED_OUT, READ_ONLY, STALE
from ._warning import warn_of_fallback

INDEX = "indexer"  # stock's name for the stream of index keys


@dataclass(frozen=True)
class StreamForm:
    dim: int
    dtype: torch.dtype
    pool: int  # the tokens that one of its own stands for
    is_index: bool

    @classmethod
    def of(cls, states: torch.Tensor, pool: int, name: str) -> "StreamForm":
        if states.dtype not in PRECISIONS or states.dim() != 3:
            raise ArgumentError(
                f"kvattn: the model's compressed states are {states.dtype} with {states.dim()} "
                "axes; a cache takes float32, float16 or bfloat16, as [batch][token][dim]"
            )
        return cls(states.shape[2], states.dtype, pool, name == INDEX)

    def configured(self, config: CacheConfig) -> CacheConfig:
        """Index keys keep the model's type: a small error in them changes which tokens are read."""
        kind = "no_values=true" if self.is_index else "values_shared_with_keys=true"
        if not self.is_index:
            with contextlib.suppress(ArgumentError):  # not every format can serve as both
                return Form(1, self.dim, self.dim, self.dtype).resolved(config, kind).config
        return CacheConfig.parse(f"key_cache_precision={PRECISIONS[self.dtype]}; {kind}")


class Stream(ABC):
    """Each row is a sequence with one head, and a length of its own."""

    is_lent = False  # from a ModelCache

    def __init__(self, form: StreamForm, rows: int) -> None:
        self.form, self.rows = form, rows
        self.edits = 0  # counts the changes other than writing

    @abstractmethod
    def place(self) -> tuple[PagedCache | StepIndex, Sequence[int]]:
        """What to give to the library, and each row's sequence in it."""

    @abstractmethod
    def length(self, row: int) -> int: ...

    @abstractmethod
    def read(self, row: int) -> torch.Tensor:
        """[token][dim], in float32."""

    @abstractmethod
    def write(self, states: torch.Tensor, firsts: Sequence[int], ends: Sequence[int]) -> None:
        """Replaces all of each row from its first place on. Those from its end on are not final."""

    def fork(self, parents: Sequence[int]) -> None:
        self.rows = len(parents)
        self.edits += 1


class PagedStream(Stream):
    def __init__(self, form: StreamForm, rows: int, config: CacheConfig) -> None:
        super().__init__(form, rows)
        own = form.configured(config)
        self.paged = PagedCache(own, heads=1, key_dim=form.dim, pages=16, page_size=PAGE)
        for row in range(rows):
            self.paged.create(row)

    def place(self) -> tuple[PagedCache, Sequence[int]]:
        return self.paged, range(self.rows)

    def length(self, row: int) -> int:
        return self.paged.length(row)

    def read(self, row: int) -> torch.Tensor:
        return torch.from_numpy(self.paged.read(row)[0][:, 0])

    def write(self, states: torch.Tensor, firsts: Sequence[int], ends: Sequence[int]) -> None:
        for row, first in enumerate(firsts):
            if (missing := first - self.length(row)) > 0:
                self.append([row], states.new_zeros(1, missing, self.form.dim))
            elif missing < 0:
                self.paged.truncate(row, first)
        self.append(range(self.rows), states)

    def fork(self, parents: Sequence[int]) -> None:
        fork_sequences(self.paged, self.rows, parents)
        super().fork(parents)

    def append(self, rows: Sequence[int], states: torch.Tensor) -> None:
        paged, count = self.paged, states.shape[1]
        if count > 0:
            if not paged.can_append(rows, count):
                paged.grow(2 * (paged.pages + paged.pages_needed(rows, count)))
            paged.append(rows, states[:, None])


class StreamPart(Source):
    """A stream's first tokens, as [batch][token][dim]. Zeros fill up its shorter rows."""

    def __init__(self, stream: Stream, length: int, dtype: torch.dtype) -> None:
        super().__init__((stream.rows, length, stream.form.dim), dtype)
        self._stream, self._edits, self.length = stream, stream.edits, length

    @property
    def stream(self) -> Stream:
        if self._edits != self._stream.edits:
            raise ArgumentError(STALE)
        return self._stream

    def ends(self) -> list[int]:
        """How many of the tokens each row has."""
        return [min(self.stream.length(row), self.length) for row in range(self.shape[0])]

    def compute(self) -> torch.Tensor:
        warn_of_fallback(COPIED_OUT)
        whole = torch.zeros(self.shape, dtype=self.dtype, device=CPU)
        for row, end in enumerate(self.ends()):
            whole[row, :end] = self.stream.read(row)[:end]
        return whole

    def check_writable(self) -> None:
        if self.dtype == self._stream.form.dtype:  # or else it is the model's own copy
            raise ArgumentError(READ_ONLY)
