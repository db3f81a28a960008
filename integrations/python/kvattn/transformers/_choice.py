"""The keys that a sparse model has chosen for each query."""

from dataclasses import dataclass

import torch

from .. import Selection
from ._padding import Padding

# Queries that list their keys share none. That costs about as much as so many more query heads.
LISTING = 10


def listing_pays(queries: int, chosen: int, seen: int, rows_in_job: int) -> bool:
    """Whether to read each query's `chosen` keys. Under a mask, it would go over `seen` keys."""
    return queries * chosen * (rows_in_job + LISTING) < seen * (queries * rows_in_job + LISTING)


@dataclass(frozen=True, eq=False)
class Choice:
    """`entries` are [batch][KV head or 1][query][count], and -1 pads them.

    Each stands for `block` keys, which count from the first that attention is given.
    """

    entries: torch.Tensor
    block: int = 1

    @classmethod
    def of(cls, indices: torch.Tensor, keys: int, block: int = 1) -> "Choice":
        """As in stock's masks, an index that is out of range chooses nothing."""
        entries = indices if indices.dim() == 4 else indices[:, None]
        if entries.shape[3] == 0:
            return cls(entries.new_full((*entries.shape[:3], 1), -1), block)
        return cls(entries.where((entries >= 0) & (entries < -(-keys // block)), -1), block)

    @property
    def lists(self) -> int:
        return self.entries.shape[1]

    @property
    def keys(self) -> int:
        """The most that a query has."""
        return self.entries.shape[3] * self.block

    def is_causal(self, position: int) -> bool:
        """Whether no query has a later key, if the first has that position."""
        ends = (self.entries.amax((0, 1, 3)) + 1) * self.block
        return bool((ends <= torch.arange(position + 1, position + 1 + len(ends))).all())

    def as_bools(self, keys: int, heads: int) -> torch.Tensor:
        """[batch][head or 1][query][key]"""
        blocks = -(-keys // self.block)
        chosen = self.entries.new_zeros(*self.entries.shape[:3], 1 + blocks, dtype=torch.bool)
        chosen = chosen.scatter_(3, self.entries.long() + 1, True)[..., 1:]
        if self.block > 1:
            chosen = chosen.repeat_interleave(self.block, 3)[..., :keys]
        return chosen if self.lists == 1 else chosen.repeat_interleave(heads // self.lists, 1)

    def part(self, row: int, first: int, end: int) -> "Choice":
        return Choice(self.entries[row % len(self.entries), None, :, first:end], self.block)

    def selections(self, rows: int, first: int, keys: int, padding: Padding) -> list[Selection]:
        """One for each row, whose `keys` start at position `first` and lack their padding."""
        entries, block = self.entries.expand(rows, -1, -1, -1), self.block
        if first or padding.end:
            is_stored = torch.from_numpy(padding.is_stored(0, first + keys))
            places = (is_stored.cumsum(1, dtype=torch.int32) - 1).where(is_stored, -1)[:, first:]
            # The last block is filled up, and then comes one for the entry -1.
            places = torch.nn.functional.pad(places, (0, -keys % block + block), value=-1)
            blocks = places.view(rows, -1, block)
            entries = blocks[torch.arange(rows)[:, None, None, None], entries].flatten(3)
            block = 1
        lists = entries[:, 0] if self.lists == 1 else entries.transpose(1, 2)
        return [Selection(each, block) for each in lists]
