"""The stored tokens of one layer, by their positions."""

import contextlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from .. import (
    ArgumentError,
    CacheConfig,
    CapacityError,
    PagedCache,
    Request,
    append_and_attend,
    attend,
    copy_sequence,
)
from ._padding import Flags, Padding, packed, runs_of

PAGE = 64  # tokens
EXACT = 64  # the last tokens, which a format with shared scales always has in f16
SLACK = 128  # the drafted tokens that a sliding layer can always take back
PRECISIONS = {torch.float32: "f32", torch.float16: "f16", torch.bfloat16: "bf16"}

Options = dict[str, Any]  # of `attend`
Pair = tuple[torch.Tensor, torch.Tensor]  # keys and values
New = tuple[torch.Tensor, torch.Tensor | None]  # without values that are shared with the keys
Write = Callable[[New], object]  # appends them


@dataclass(frozen=True)
class Form:
    """A layer's shape, the type of its keys in the model, and its formats."""

    heads: int
    key_dim: int
    value_dim: int
    dtype: torch.dtype
    config: CacheConfig = CacheConfig()
    is_latent: bool = False  # MLA's: a key is a latent and a rotary part, and its value that latent
    is_sparse: bool = False  # queries read single tokens, whose dims should then lie together

    def configured(self, config: CacheConfig) -> "Form":
        """With every choice spelled out. The default is the model's type."""
        if self.is_latent:
            with contextlib.suppress(ArgumentError):  # those formats store the latent twice
                return self.resolved(config, "values_shared_with_keys=true")
        return self.resolved(config, "kv_cache_layout=0213" if self.is_sparse else "")

    def joined(self, config: CacheConfig) -> "Form | None":
        """For a latent and a rotary part: the two as one key, unless the groups do not fit that."""
        whole = self.key_dim + self.value_dim
        try:
            return replace(self, key_dim=whole, value_dim=self.key_dim, is_latent=True).configured(
                config
            )
        except ArgumentError:
            return None

    def resolved(self, config: CacheConfig, more_defaults: str) -> "Form":
        resolved = config.resolve(
            heads=self.heads,
            key_dim=self.key_dim,
            value_dim=self.value_dim,
            defaults=f"kv_cache_precision={PRECISIONS[self.dtype]}; {more_defaults}",
        )
        return replace(self, config=resolved)

    def as_stored(self, keys: torch.Tensor, values: torch.Tensor) -> Pair:
        """From what the model gives to its cache."""
        return (torch.cat([keys, values], -1), keys) if self.is_latent else (keys, values)

    def as_given(self, keys: torch.Tensor, values: torch.Tensor) -> Pair:
        """The reverse."""
        if not self.is_latent:
            return keys, values
        return keys[..., : self.value_dim].contiguous(), keys[..., self.value_dim :].contiguous()


class Rows(ABC):
    """Each row has `length` positions, of which its `padding` has no tokens. Requests name rows."""

    is_lent = False  # from a ModelCache

    def __init__(self, form: Form, count: int) -> None:
        self._form, self.count = form, count
        self.length = 0
        self.padding = Padding.none(count)

    @property
    @abstractmethod
    def paged(self) -> PagedCache: ...

    def padding_after(self, shown: Flags | None, first: int, new: int) -> Padding:
        """As `Padding.extended`."""
        return self.padding.extended(shown, first, new)

    def append(
        self, keys: torch.Tensor, values: torch.Tensor, padding: Padding, write: Write | None
    ) -> None:
        """Leaves out the new `padding`. If there is any, `write` gets the other tokens `packed`."""
        tokens = keys.shape[2]
        batch: Sequence[int | Request] = range(self.count)
        if padding.end > self.length:
            is_stored = padding.is_stored(self.length, self.length + tokens)
            keys, values = packed(keys, is_stored), packed(values, is_stored)
            batch = [Request(row, n) for row, n in enumerate(is_stored.sum(1).tolist()) if n]
        is_shared = self._form.config.values_shared_with_keys
        self._store(batch, (keys, None if is_shared else values), write)
        self.length, self.padding = self.length + tokens, padding

    def append_and_attend(
        self, requests: list[Request], new: New, query: torch.Tensor, options: Options
    ) -> object:
        """For use in a `Write`."""
        return append_and_attend(self.paged, requests, *new, query, **options)

    def attend(self, requests: list[Request], query: torch.Tensor, options: Options) -> object:
        return attend(self.paged, requests, query, accept_coded_past=True, **options)

    def read(self, row: int, first: int, keys: torch.Tensor, values: torch.Tensor) -> None:
        """Fills [head][position][dim] from position `first` on. Padding gives zeros."""
        is_stored = self.padding.is_stored(first, first + keys.shape[1])[row]
        for a, b in runs_of(~is_stored):
            keys[:, a:b] = values[:, a:b] = 0
        for a, b in runs_of(is_stored):
            place = self.padding.stored_before(row, first + a)
            out = keys[:, a:b].transpose(0, 1), values[:, a:b].transpose(0, 1)
            self._read(row, place, place + b - a, out)

    @abstractmethod
    def can_truncate(self, length: int) -> bool: ...

    def truncate(self, length: int) -> None:
        self.length, self.padding = length, self.padding.cropped(length)

    def fork(self, parents: Sequence[int]) -> None:
        """Makes the batch one fork for each of the `parents`."""
        self.count = len(parents)
        self.padding = Padding(tuple(self.padding.rows[parent] for parent in parents))

    def prepare(self, recorded: int, has_checkpoint: bool) -> None:  # noqa: B027
        """Before a step: so many tokens may be taken back, and the step may have to be undone."""

    @abstractmethod
    def end_checkpoint(self, goes_back: bool = False) -> None:
        """After a step."""

    @abstractmethod
    def _store(self, batch: Sequence[int | Request], new: New, write: Write | None) -> None: ...

    @abstractmethod
    def _read(self, row: int, first: int, end: int, out: Pair) -> None: ...


def fork_sequences(paged: PagedCache, count: int, parents: Sequence[int]) -> None:
    """Replaces the sequences from 0 up to `count` with a fork of each of the `parents`."""
    if not parents or not all(0 <= parent < count for parent in parents):
        raise ArgumentError(f"kvattn: cannot take rows {parents} of a batch of {count}")
    for row in range(count, len(parents)):
        paged.create(row)
    paged.reorder(range(len(parents)), parents)
    for row in range(len(parents), count):
        paged.release(row)


class PagedRows(Rows):
    """Row i of the batch is sequence i of a PagedCache of their own. Its pool doubles."""

    def __init__(self, form: Form, count: int, window: int | None) -> None:
        super().__init__(form, count)
        self._window = window
        self._paged = self._pool(pages=16, slack=SLACK)
        self._last_append = 0
        self._checkpoint: tuple[int, Padding] | None = None  # row i's fork is sequence -1 - i

    @property
    def paged(self) -> PagedCache:
        return self._paged

    def make_room(self, tokens: int) -> None:
        """For so many more in each row."""
        paged = self.paged
        paged.grow(2 * (paged.pages + paged.pages_needed(range(self.count), tokens)))

    def append(
        self, keys: torch.Tensor, values: torch.Tensor, padding: Padding, write: Write | None
    ) -> None:
        try:
            super().append(keys, values, padding, write)
        except CapacityError:
            self.make_room(keys.shape[2])
            super().append(keys, values, padding, write)
        if self._window and self._last_append > self._window + SLACK:
            self.paged.shrink()  # most of a long prompt has just left the window
        self._last_append = keys.shape[2]

    def can_truncate(self, length: int) -> bool:
        lengths = (self.padding.stored_before(row, length) for row in range(self.count))
        return all(map(self.paged.can_truncate, range(self.count), lengths))

    def truncate(self, length: int) -> None:
        for row in range(self.count):
            self.paged.truncate(row, self.padding.stored_before(row, length))
        super().truncate(length)

    def prepare(self, recorded: int, has_checkpoint: bool) -> None:
        """A checkpoint is a fork of each row. A deep cut would bring f16 tokens back as codes."""
        if self._window:
            self._fit_slack(recorded)
        if has_checkpoint and self._checkpoint is None:
            for row in range(self.count):
                self.paged.fork(row, -1 - row)
            self._checkpoint = self.length, self.padding

    def end_checkpoint(self, goes_back: bool = False) -> None:
        if self._checkpoint is None:
            return
        forks = range(-1, -1 - self.count, -1)
        if goes_back:
            self.paged.reorder(range(self.count), forks)
            self.length, self.padding = self._checkpoint
        for fork in forks:
            self.paged.release(fork)
        self._checkpoint = None

    def fork(self, parents: Sequence[int]) -> None:
        self.end_checkpoint()
        fork_sequences(self.paged, self.count, parents)
        super().fork(parents)

    def _store(self, batch: Sequence[int | Request], new: New, write: Write | None) -> None:
        if batch:
            write(new) if write else self.paged.append(batch, *new)

    def _read(self, row: int, first: int, end: int, out: Pair) -> None:
        self.paged.read(row, first, end, out=out)

    def _fit_slack(self, tokens: int) -> None:
        """Moves to a pool that can take back so many tokens, and keeps at most twice as many."""
        old, needed = self.paged, max(tokens, SLACK)
        if needed <= old.slack <= 2 * needed:
            return
        self.end_checkpoint()
        slack = 2 * needed if needed > SLACK else SLACK
        new = self._pool(self.count * (min(self.length, old.window + slack) // PAGE + 4), slack)
        for row in range(self.count):
            copy_sequence(old, row, new, row)
        self._paged = new

    def _pool(self, pages: int, slack: int) -> PagedCache:
        pool = PagedCache(
            self._form.config,
            heads=self._form.heads,
            key_dim=self._form.key_dim,
            value_dim=self._form.value_dim,
            pages=pages,
            page_size=PAGE,
            window=self._window,
            slack=slack,
        )
        for row in range(self.count):
            pool.create(row)
        return pool
