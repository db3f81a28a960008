"""Padding that a layer leaves out, and where the other tokens lie without it."""

from dataclasses import dataclass, field

import numpy as np
import torch
from numpy.typing import NDArray

from .. import ArgumentError

Flags = NDArray[np.bool_]
Run = tuple[int, int]  # a first position, and the one after the last


def runs_of(flags: Flags, first: int = 0) -> list[Run]:
    """The runs of true flags, where the first flag has the position `first`."""
    edges = (np.flatnonzero(np.diff(flags, prepend=False, append=False)) + first).tolist()
    return list(zip(edges[::2], edges[1::2], strict=True))


def packed(tensor: torch.Tensor, chosen: Flags) -> torch.Tensor:
    """The `chosen` [batch][token] of [batch][head][token][dim], as [token][head][dim]."""
    return tensor.transpose(1, 2)[torch.from_numpy(chosen)]


@dataclass(slots=True)
class Padding:
    """For each row of a batch, the runs of positions that have no stored token. Never changed."""

    rows: tuple[tuple[Run, ...], ...]
    end: int = field(init=False)  # of the last run in any row, or 0

    def __post_init__(self) -> None:
        self.end = max((runs[-1][1] for runs in self.rows if runs), default=0)

    @classmethod
    def none(cls, rows: int) -> "Padding":
        return cls(((),) * rows)

    def stored_before(self, row: int, position: int) -> int:
        """The number of tokens before a position, which is its place in the row's sequence."""
        return position - sum(min(b, position) - a for a, b in self.rows[row] if a < position)

    def is_stored(self, first: int, end: int) -> Flags:
        """[batch][position], for the positions from `first` up to `end`."""
        flags = np.ones((len(self.rows), end - first), np.bool_)
        for row, runs in enumerate(self.rows):
            for a, b in runs:
                flags[row, max(a - first, 0) : max(b - first, 0)] = False
        return flags

    def cropped(self, length: int) -> "Padding":
        return Padding(
            tuple(tuple((a, min(b, length)) for a, b in runs if a < length) for runs in self.rows)
        )

    def extended(self, shown: Flags | None, first: int, new: int) -> "Padding":
        """Adds the padding from position `new` on, and checks that a mask hides the rest.

        `shown` is false for what the mask hides, as [batch][position] from `first` on. A batch of
        one broadcasts, and None shows all.
        """
        for row, runs in enumerate(self.rows if self.end > first else ()):
            for a, b in (run for run in runs if run[1] > first):
                if shown is None or shown[row % len(shown), max(a - first, 0) : b - first].any():
                    raise ArgumentError(
                        f"kvattn: positions {a} to {b - 1} of row {row} were padding, which this "
                        "format does not store; pass an attention_mask that still hides them"
                    )
        if shown is None or shown[:, new - first :].all():
            return self
        rows = []
        for row, runs in enumerate(self.rows):
            more = runs_of(~shown[row % len(shown), new - first :], new)
            if runs and more and runs[-1][1] == more[0][0]:
                runs, more[0] = runs[:-1], (runs[-1][0], more[0][1])
            rows.append((*runs, *more))
        return Padding(tuple(rows))
