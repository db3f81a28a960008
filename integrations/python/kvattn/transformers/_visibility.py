"""Which keys each query sees, as kvattn's options and requests."""

from dataclasses import dataclass, field, replace
from typing import Any

import torch

from .. import Request
from ._choice import Choice, listing_pays
from ._padding import Flags, Padding

HIDING = -9e3  # masks hide a key with -1e4, which bfloat16 rounds up, or with anything lower


@dataclass(slots=True, eq=False)
class Visibility:
    """Positions count from the first key that attention is given."""

    causal: bool = False
    window: int | None = None
    lookahead: int | None = None
    position: int = 0  # of the first query
    key_ranges: list[tuple[int, int]] | None = None  # for each row, its keys without padding
    bias: torch.Tensor | None = None  # [batch][head][query][key]; floats, or False to hide
    shown: Flags | None = None  # [batch][key], and false for padding, which the others hide too
    choice: Choice | None = None  # the only keys to read

    # The arguments and result of the last call of `requests`. Most layers ask for the same.
    _last: tuple[object, list[Request]] | None = field(default=None, init=False)

    @classmethod
    def read_from(cls, mask: torch.Tensor, new: int, keys: int) -> "Visibility":
        """Finds what an array hides, and its padding. Its queries are the last `new` keys."""
        sees = mask
        if mask.dtype != torch.bool:
            sees = ~(mask <= HIDING)
            mask = mask.where(sees, -torch.inf)
        if mask.shape[3] != keys:  # it broadcasts, or attention will refuse it
            return cls(bias=mask)
        return cls(bias=mask, shown=_shown_by(sees.any(1).expand(-1, new, -1)).numpy())

    def add_bias(self, more: torch.Tensor) -> "Visibility":
        if self.bias is not None and self.bias.dtype == torch.bool:
            more = torch.where(self.bias, more, -torch.inf)
        elif self.bias is not None:
            more = more + self.bias
        return replace(self, bias=more)

    def among(self, choice: Choice, keys: int, rows_in_job: int) -> "Visibility":
        """Only the chosen keys. `rows_in_job` are the query heads of a KV head."""
        queries = choice.entries.shape[2]
        # With a list for each KV head, a mask would need an array for each query head.
        if choice.lists > 1 or listing_pays(queries, choice.keys, keys - queries // 2, rows_in_job):
            return replace(self, choice=choice)
        chosen = choice.as_bools(keys, heads=1)
        if self.bias is None or self.bias.dtype == torch.bool:
            return replace(self, bias=chosen if self.bias is None else chosen & self.bias)
        return replace(self, bias=torch.where(chosen, self.bias, -torch.inf))

    def with_padding(self, shown: Flags) -> "Visibility":
        """For one that has no bias yet."""
        firsts, counts = shown.argmax(axis=1).tolist(), shown.sum(axis=1).tolist()
        key_ranges = [(first, first + count) for first, count in zip(firsts, counts, strict=True)]
        if all(row[first:end].all() for row, (first, end) in zip(shown, key_ranges, strict=True)):
            return replace(self, shown=shown, key_ranges=key_ranges)
        # There is padding between tokens, as after a second turn.
        return replace(self, shown=shown, bias=torch.from_numpy(shown)[:, None, None, :])

    def looks_ahead(self, queries: int, keys: int) -> bool:
        """Whether any query sees a later key, if the queries are the last keys."""
        if self.causal or queries == 1:
            return False
        if self.bias is None:
            return True
        new = self.bias.expand(-1, -1, queries, keys)[..., max(keys - queries, 0) :]
        return bool((new if new.dtype == torch.bool else ~(new <= HIDING)).triu(1).any())

    def options(self, has_bias: bool = True) -> dict[str, Any]:
        """For `attend`. Requests that count only stored tokens have the bias themselves."""
        bias = self.bias if has_bias else None
        return dict(causal=self.causal, window=self.window, lookahead=self.lookahead, bias=bias)

    def part(self, row: int, first: int, end: int) -> "Visibility":
        """For a batch of one row, with its queries from `first` up to `end`."""
        bias, key_ranges = self.bias, self.key_ranges
        if bias is not None:
            queries = slice(first, end) if bias.shape[2] > 1 else slice(None)
            bias = bias[row % len(bias), None, :, queries]
        if key_ranges is not None:
            key_ranges = [key_ranges[row % len(key_ranges)]]
        choice = self.choice and self.choice.part(row, first, end)
        own = replace(self, position=self.position + first, shown=None)
        return replace(own, key_ranges=key_ranges, bias=bias, choice=choice)

    def requests(
        self, rows: int, queries: int, first: int, keys: int, padding: Padding | None = None
    ) -> list[Request]:
        """A request for each row, whose `keys` start at position `first`.

        With `padding`, they count only stored tokens, and each has its own part of the bias.
        """
        arguments = (rows, queries, first, keys, padding)
        if self._last is None or self._last[0] != arguments:
            places = padding or Padding.none(rows)
            made = [self._request(row, queries, first, keys, places) for row in range(rows)]
            if places.end and self.bias is not None:
                is_stored = torch.from_numpy(places.is_stored(first, first + keys))
                for request, bias, stored in zip(
                    made, self.bias.expand(rows, -1, -1, keys), is_stored, strict=True
                ):
                    bias = bias.transpose(0, 1)[:, :, stored]
                    request.bias = None if bias.dtype == torch.bool and bias.all() else bias
            if self.choice is not None:
                selections = self.choice.selections(rows, first, keys, places)
                for request, selection in zip(made, selections, strict=True):
                    request.selection = selection
            self._last = arguments, made
        return self._last[1]

    def _request(self, row: int, queries: int, first: int, keys: int, padding: Padding) -> Request:
        def place(position: int) -> int:
            return padding.stored_before(row, first + position)

        low, high = self.key_ranges[row % len(self.key_ranges)] if self.key_ranges else (0, keys)
        # A cache's own window always applies. To queries at negative positions, it hides nothing.
        return Request(
            row,
            position=place(self.position) if self.causal or self.window else -queries,
            first_key=place(low),
            end_key=place(high),
            bias_first_key=place(0),
        )


def _shown_by(sees: torch.Tensor) -> torch.Tensor:
    """The keys that are no padding, from [batch][query][key]. The queries are the last keys."""
    old = sees.shape[2] - sees.shape[1]
    # So that its softmax has a term, some masks let left padding see everything, or else itself.
    sees = sees & ~_leading(sees.all(2))[:, :, None]
    shown, among_new = sees.any(1), sees[:, :, old:]
    if not among_new.diagonal(dim1=1, dim2=2).any():  # a later step may be the first to look
        shown[:, old:] = True
        return shown
    is_lone = ~(among_new.tril(-1).any(1) | among_new.triu(1).any(1))
    shown[:, old:] &= ~_leading(is_lone) | shown[:, :old].any(1, keepdim=True)
    return shown


def _leading(flags: torch.Tensor) -> torch.Tensor:
    """The true flags at the start of each row, unless they are all of it."""
    return flags.cummin(1).values & ~flags.all(1, keepdim=True)
