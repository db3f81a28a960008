"""Sequences that lie end to end in the rows of a batch, and see only their own keys."""

from dataclasses import dataclass

import torch

from .. import ArgumentError, Batch, View, attend
from ._lazy import CPU, LazyTensor, plain
from ._rows import Options
from ._tracing import is_traced
from ._visibility import Visibility


@dataclass(frozen=True, eq=False)
class Packing:
    """It also serves as one of stock's mask functions.

    Starts count the tokens of all rows in turn, and have one more entry for the end. A sequence's
    queries are the last of its keys. Queries after the end are padding.
    """

    query_starts: torch.Tensor
    key_starts: torch.Tensor
    shape: tuple[int, int, int]  # the rows, and the queries and keys in each
    rules: Visibility  # within a sequence
    tables: torch.Tensor | None = None  # each sequence's pages, if its keys may be `Paged`

    @classmethod
    def of_numbers(cls, sequences: torch.Tensor, rules: Visibility) -> "Packing":
        """From the number of each [row][token]'s sequence."""
        rows, tokens = sequences.shape
        is_first = sequences.diff(prepend=sequences[:, :1] - 1) != 0
        firsts = is_first.flatten().nonzero()[:, 0]
        starts = torch.nn.functional.pad(firsts, (0, 1), value=rows * tokens).int()
        return cls(starts, starts, (rows, tokens, tokens), rules)

    def __call__(
        self, row: torch.Tensor, head: torch.Tensor, query: torch.Tensor, key: torch.Tensor
    ) -> torch.Tensor:
        own, after_query = _place(row * self.shape[1] + query, self.query_starts)
        other, after_key = _place(row * self.shape[2] + key, self.key_starts)
        sees, rules = own == other, self.rules
        if rules.causal or rules.lookahead is not None:
            sees = sees & (after_query <= after_key + (rules.lookahead or 0))
        if rules.window is not None:
            sees = sees & (after_key < after_query + rules.window)
        return sees

    def firsts(self) -> torch.Tensor:
        """For each [row][query], where in that row its sequence starts."""
        rows, queries, _ = self.shape
        firsts = self.query_starts[:-1].repeat_interleave(self.query_starts.diff())
        return firsts.view(rows, queries) - torch.arange(rows)[:, None] * queries

    def attend(
        self, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, options: Options
    ) -> torch.Tensor:
        """Takes [row][head][token][dim], and returns [row][token][head][dim]."""
        if self.tables is not None and _is_in_pages(key) and _is_in_pages(value):
            assert isinstance(key, Paged) and isinstance(value, Paged)
            pages = key.pages.transpose(1, 2), value.pages.transpose(1, 2)
            view = View(*pages, lengths=self.key_starts.diff(), tables=self.tables)
            batch = Batch(self.query_starts)
        else:
            view = View(_by_token(key), _by_token(value))
            batch = Batch(self.query_starts, self.key_starts)
        shape = *self.shape[:2], query.shape[1], value.shape[3]
        outputs = torch.empty(shape, dtype=value.dtype, device=CPU)
        out, end = outputs.flatten(0, 1), int(self.query_starts[-1])
        out[end:] = 0
        attend(view, batch, _by_token(query)[:end], out=out[:end], **options | self.rules.options())
        return outputs


class Paged(LazyTensor):
    """The keys or values of packed sequences, which lie in `pages` as [page][token][head][dim]."""

    pages: torch.Tensor
    slots: torch.Tensor  # of each token, counting through all pages

    @classmethod
    def of(cls, pages: torch.Tensor, slots: torch.Tensor) -> "Paged":
        paged = cls.blank((1, pages.shape[2], len(slots), pages.shape[3]), pages.dtype)
        paged.pages, paged.slots = pages, slots
        return paged

    def compute(self) -> torch.Tensor:
        return self.pages.flatten(0, 1).index_select(0, self.slots).transpose(0, 1)[None]


def _is_in_pages(tensor: torch.Tensor) -> bool:
    return isinstance(tensor, Paged) and tensor.result is None


def _by_token(tensor: torch.Tensor) -> torch.Tensor:
    return plain(tensor).transpose(1, 2).flatten(0, 1)


def _place(tokens: torch.Tensor, starts: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """The sequence of each token, and how far its end is."""
    sequence = torch.bucketize(tokens, starts[1:].long(), right=True)
    return sequence, starts[(sequence + 1).clamp(max=starts.shape[0] - 1)] - tokens


def starts_of(name: str, given: object, tokens: int) -> torch.Tensor:
    """Checks an argument such as `cu_seq_lens_q`. A graph does so each time that it runs."""
    starts = given if isinstance(given, torch.Tensor) else torch.tensor(given)
    if starts.dim() != 1 or starts.shape[0] < 2 or starts.dtype not in (torch.int32, torch.int64):
        raise ArgumentError(
            f"kvattn: `{name}` is {starts.dtype} of shape {tuple(starts.shape)}; it must be a row "
            "of integers, with the start of each sequence and the end of the last"
        )
    check = _checked_in_a_graph if is_traced() or not starts.is_cpu else _checked
    return check(name, starts, tokens)


def _checked(name: str, starts: torch.Tensor, tokens: int) -> torch.Tensor:
    if starts[0] != 0 or starts[-1] != tokens or (starts.diff() < 0).any():
        raise ArgumentError(
            f"kvattn: `{name}` goes from {int(starts[0])} to {int(starts[-1])}; it must go from 0 "
            f"to the {tokens} tokens that attention is given, and never fall"
        )
    return starts.clone()  # an operator may not return its argument


_checked_in_a_graph = torch.library.custom_op("kvattn::checked_starts", _checked, mutates_args=())
_checked_in_a_graph.register_fake(lambda name, starts, tokens: torch.empty_like(starts))
