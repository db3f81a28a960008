"""The stored tokens of one layer, by their positions. Row i of the batch is sequence i."""

from collections.abc import Callable, Sequence

import torch

from .. import ArgumentError, CacheConfig, CapacityError, PagedCache, Request, copy_sequence
from ._padding import Padding, packed, runs_of

PAGE = 64  # tokens
EXACT = 64  # the last tokens, which a format with shared scales always has in f16
SLACK = 128  # the drafted tokens that a sliding layer can always take back

Write = Callable[[PagedCache, torch.Tensor, torch.Tensor], object]  # appends keys and values


class Rows:
    """Each row has `length` positions, of which its `padding` has no tokens. The pool doubles."""

    def __init__(
        self, config: CacheConfig, count: int, shape: tuple[int, int, int], window: int | None
    ) -> None:
        self.paged = _pool(config, shape, window, pages=16, slack=SLACK)
        self.count = count
        self.length = 0
        self.padding = Padding.none(count)
        self._window = window
        self._last_append = 0
        self._checkpoint: tuple[int, Padding] | None = None  # row i's fork is sequence -1 - i
        for row in range(count):
            self.paged.create(row)

    def append(
        self, keys: torch.Tensor, values: torch.Tensor, padding: Padding, write: Write | None
    ) -> None:
        """Leaves out the new `padding`. If there is any, `write` gets the other tokens `packed`."""
        paged, tokens = self.paged, keys.shape[2]
        batch: Sequence[int] | Sequence[Request] = range(self.count)
        if padding.end > self.length:
            is_stored = padding.is_stored(self.length, self.length + tokens)
            keys, values = packed(keys, is_stored), packed(values, is_stored)
            batch = [Request(row, n) for row, n in enumerate(is_stored.sum(1).tolist()) if n]
        write = write or (lambda cache, *rows: cache.append(batch, *rows))
        try:
            if batch:
                write(paged, keys, values)
        except CapacityError:
            paged.grow(2 * (paged.pages + paged.pages_needed(range(self.count), tokens)))
            write(paged, keys, values)
        self.length, self.padding = self.length + tokens, padding
        if self._window and self._last_append > self._window + SLACK:
            paged.shrink()  # most of a long prompt has just left the window
        self._last_append = tokens

    def read(self, row: int, first: int, keys: torch.Tensor, values: torch.Tensor) -> None:
        """Fills [head][position][dim] from position `first` on. Padding gives zeros."""
        is_stored = self.padding.is_stored(first, first + keys.shape[1])[row]
        for a, b in runs_of(~is_stored):
            keys[:, a:b] = values[:, a:b] = 0
        for a, b in runs_of(is_stored):
            place = self.padding.stored_before(row, first + a)
            out = keys[:, a:b].transpose(0, 1), values[:, a:b].transpose(0, 1)
            self.paged.read(row, place, place + b - a, out=out)

    def can_truncate(self, length: int) -> bool:
        lengths = (self.padding.stored_before(row, length) for row in range(self.count))
        return all(map(self.paged.can_truncate, range(self.count), lengths))

    def truncate(self, length: int) -> None:
        for row in range(self.count):
            self.paged.truncate(row, self.padding.stored_before(row, length))
        self.length, self.padding = length, self.padding.cropped(length)

    def checkpoint(self) -> None:
        """Keeps a fork of each row. A deep cut would bring the f16 tokens back only as codes."""
        if self._checkpoint is None:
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
        """Makes the batch one fork for each of the `parents`."""
        if not parents or not all(0 <= parent < self.count for parent in parents):
            raise ArgumentError(f"kvattn: cannot take rows {parents} of a batch of {self.count}")
        self.end_checkpoint()
        for row in range(self.count, len(parents)):
            self.paged.create(row)
        self.paged.reorder(range(len(parents)), parents)
        for row in range(len(parents), self.count):
            self.paged.release(row)
        self.count = len(parents)
        self.padding = Padding(tuple(self.padding.rows[parent] for parent in parents))

    def fit_slack(self, tokens: int) -> None:
        """Moves to a pool that can take back so many tokens, and keeps at most twice as many."""
        old, needed = self.paged, max(tokens, SLACK)
        if needed <= old.slack <= 2 * needed:
            return
        self.end_checkpoint()
        slack = 2 * needed if needed > SLACK else SLACK
        pages = self.count * (min(self.length, old.window + slack) // PAGE + 4)
        new = _pool(old.config, (old.heads, old.key_dim, old.value_dim), old.window, pages, slack)
        for row in range(self.count):
            new.create(row)
            copy_sequence(old, row, new, row)
        self.paged = new


def _pool(
    config: CacheConfig, shape: tuple[int, int, int], window: int | None, pages: int, slack: int
) -> PagedCache:
    heads, key_dim, value_dim = shape
    return PagedCache(
        config,
        heads=heads,
        key_dim=key_dim,
        value_dim=value_dim,
        pages=pages,
        page_size=PAGE,
        window=window,
        slack=slack,
    )
