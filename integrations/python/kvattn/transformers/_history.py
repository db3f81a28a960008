"""What a cache's keys were computed from, so that another prompt is not taken for it."""

import zlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray

UNKNOWN = -1  # and lower marks are the checksums of embeddings
STALE = 2  # in place of a mask's 0 or 1, so that no prompt matches

Marks = NDArray[np.int64]
Embed = Callable[[torch.Tensor], torch.Tensor]


def _marks_of(inputs: torch.Tensor) -> Marks:
    if inputs.dim() == 2:
        return inputs.long().numpy(force=True).copy()
    tokens = inputs.flatten(2).flatten(0, 1)
    sums = [zlib.crc32(each.float().contiguous().numpy(force=True).data) for each in tokens]
    return UNKNOWN - 1 - np.array(sums, np.int64).reshape(inputs.shape[:2])


@dataclass(frozen=True, eq=False)
class History:
    """Two marks for each [row][position]: its id or embedding, and whether the mask showed it."""

    marks: Marks

    @classmethod
    def unknown(cls, rows: int, length: int) -> "History":
        return cls(np.full((rows, length, 2), UNKNOWN, np.int64))

    @classmethod
    def of(cls, inputs: torch.Tensor, mask: object) -> "History":
        """From ids or embeddings, and the `attention_mask` that ends with them."""
        rows, length = inputs.shape[:2]
        marks = cls.unknown(rows, length).marks
        marks[:, :, 0] = _marks_of(inputs)
        if mask is None:
            marks[:, :, 1] = True
        elif isinstance(mask, torch.Tensor) and mask.dim() == 2 and mask.shape[1] >= length:
            marks[:, :, 1] = mask[:, mask.shape[1] - length :].bool().numpy(force=True)
        return cls(marks)

    @property
    def rows(self) -> int:
        return len(self.marks)

    @property
    def length(self) -> int:
        return int(self.marks.shape[1])

    def ids(self, row: int) -> Marks:
        """Negative where a token's id is not known."""
        return self.marks[row, :, 0]

    def of_rows(self, rows: Sequence[int]) -> "History":
        return History(self.marks[list(rows)])

    def fitted(self, rows: int, length: int) -> "History":
        """With its rows repeated, and cut or filled to a length."""
        if self.rows == 0 or rows % self.rows != 0:
            return History.unknown(rows, length)
        marks = self.marks if rows == self.rows else self.marks.repeat(rows // self.rows, 0)
        if length <= self.length:
            return History(marks[:, :length])
        return History(marks).then(History.unknown(rows, length - self.length))

    def stale(self) -> "History":
        """For keys that no prompt would give any more."""
        marks = self.marks.copy()
        marks[:, :, 1] = STALE
        return History(marks)

    def then(self, later: "History") -> "History":
        return History(np.concatenate([self.marks, later.marks], 1))

    def is_continued_by(self, prompt: "History", embed: Embed) -> bool:
        """Whether the prompt has these tokens, as far as they are known, and at least one more."""
        if prompt.length <= self.length or prompt.rows % max(self.rows, 1) != 0:
            return False
        ours, theirs = (each.fitted(prompt.rows, self.length).marks for each in (self, prompt))
        if (ours < UNKNOWN).any() or (theirs < UNKNOWN).any():
            ours, theirs = _embedded(ours, embed), _embedded(theirs, embed)
        return bool(((ours == theirs) | (ours == UNKNOWN) | (theirs == UNKNOWN)).all())


def _embedded(marks: Marks, embed: Embed) -> Marks:
    marks = marks.copy()
    ids = marks[:, :, 0]
    if (is_id := ids >= 0).any():
        ids[is_id] = _marks_of(embed(torch.from_numpy(ids[is_id])[None]))[0]
    return marks
