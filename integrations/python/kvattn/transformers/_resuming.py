"""Starts a batch's sequences from their prefixes, and brings all rows to one position."""

from collections.abc import Callable

from ._lent import Ids
from ._passes import Pass
from ._rows import PAGE
from ._store import Store

PASS = 24  # a forward pass costs about as much as so many more tokens in another


class Resuming:
    """`run(row, sequence, first, end)` adds some of a row's tokens in a forward pass of their own.

    It adds each new sequence to `sequences` at once, so that the caller can release them.
    """

    def __init__(
        self,
        store: Store,
        scope: int,
        prompt: Pass,
        sequences: list[int],
        run: Callable[[int, int, int, int], None],
    ) -> None:
        self._store, self._scope, self._prompt = store, scope, prompt
        self._sequences, self._run = sequences, run
        self.reused = 0  # tokens, in all rows
        firsts: dict[bytes, int] = {}  # beams and samples repeat their rows
        self._firsts = [
            firsts.setdefault(ids[pad:].tobytes(), row)
            for row, (ids, pad) in enumerate(zip(prompt.ids, prompt.pads, strict=True))
        ]

    @property
    def is_one_prompt(self) -> bool:
        return not any(self._firsts) and not any(self._prompt.pads)

    def start(self, latest: int, may_run: bool) -> int:
        """Returns the position, up to `latest`, from which the whole batch is to go on.

        Without `may_run`, the batch must be one prompt.
        """
        if self.is_one_prompt and (len(self._firsts) == 1 or not may_run):
            ids = self._prompt.ids[0, : latest + 1]
            sequence, position = self._create(0, ids)
            while may_run and position + (size := self._size(sequence, ids[position:])) <= latest:
                self._run(0, sequence, position, position + size)
                position += size
            for _ in self._firsts[1:]:
                self._fork(0)
            return position
        position = self._cheapest(latest)
        for row, first in enumerate(self._firsts):
            if first == row:
                self._bring(row, position)
            else:
                self._fork(first)
        return position

    def _cheapest(self, latest: int) -> int:
        """The rows go on together from the shortest prefix, or each catches up by itself."""
        ends = []
        for row in set(self._firsts):
            ids, pad = self._prompt.ids[row], self._prompt.pads[row]
            ends.append(pad + self._store.cache.reusable(ids[pad : latest + 1], scope=self._scope))
        together = min(*ends, latest)
        apart = sum(latest - end + PASS for end in ends if end < latest)
        return together if len(self._firsts) * (latest - together) <= apart else latest

    def _bring(self, row: int, position: int) -> None:
        pad = self._prompt.pads[row]
        ids, end = self._prompt.ids[row, pad:], max(position - pad, 0)
        has_more = self._store.cache.reusable(ids, scope=self._scope) > end
        sequence, length = self._create(row, ids[: end + 1] if has_more else ids)
        if length > end:  # another thread has just added a longer prefix
            self._store.cache.truncate(sequence, length := 0)
        while length < end:
            size = self._size(sequence, ids[length:end])
            self._run(row, sequence, length, length + size)
            length += size

    def _size(self, sequence: int, ids: Ids) -> int:
        """A state can be saved only where a step ends, and a window frees its pages only then."""
        cache = self._store.cache
        size = cache.step_size(sequence, ids)
        while self._store.has_windows and size > PAGE and not cache.can_begin(sequence, ids[:size]):
            size //= 2
        return size

    def _create(self, row: int, ids: Ids) -> tuple[int, int]:
        sequence = next(self._store.ids)
        length = self._store.cache.create(sequence, ids, scope=self._scope)
        self._sequences.append(sequence)
        self.reused += length * self._firsts.count(row)
        return sequence, length

    def _fork(self, row: int) -> None:
        sequence = next(self._store.ids)
        self._store.cache.fork(self._sequences[row], sequence)
        self._sequences.append(sequence)
