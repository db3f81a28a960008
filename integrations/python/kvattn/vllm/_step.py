"""What a step of vLLM asks of attention, in kvattn's terms."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import torch

from .. import Batch, PagedView, Request, View, attend


@dataclass
class Step:
    """A group of layers shares one. vLLM's wrappers copy and set its fields."""

    query_starts: torch.Tensor
    lengths: torch.Tensor
    tables: torch.Tensor
    slot_mapping: torch.Tensor  # vLLM's name, which its cross-attention reads
    causal: bool | list[bool]  # for all requests, or for each
    # By request, the first and last positions of tokens that see each other, such as an image's.
    # vLLM's name: Gemma 4 sets it to None for its full layers, where images stay causal.
    mm_prefix_range: Mapping[int, Sequence[tuple[int, int]]] | None


def _image_requests(step: Step) -> Iterator[tuple[slice, Request]]:
    """The step's rows within each image, with a request that sees to that image's end."""
    for sequence, images in (step.mm_prefix_range or {}).items():
        if not images or sequence >= len(step.lengths):
            continue
        first_row, end_row = step.query_starts[sequence : sequence + 2].tolist()
        length = int(step.lengths[sequence])
        to_row = end_row - length
        for first, last in images:
            first, end = max(first, first_row - to_row), min(last + 1, length)
            if first < end:
                request = Request(sequence, end - first, position=first, end_key=end, causal=False)
                yield slice(first + to_row, end + to_row), request


def _reach(window: int | None) -> dict[str, Any]:
    """In vLLM, a window that is not causal reaches as far ahead as back."""
    return {} if window is None else {"window": window, "lookahead": window - 1}


def attend_paged(
    view: PagedView,
    step: Step,
    queries: torch.Tensor,
    out: torch.Tensor,
    window: int | None,
    options: Mapping[str, Any],
) -> None:
    view.lengths, view.tables = step.lengths, step.tables
    rows = slice(int(step.query_starts[-1]))  # the others are padding
    batch: Batch | list[Request]
    if isinstance(step.causal, bool):
        batch, causal = Batch(step.query_starts), step.causal
    else:
        ranges = enumerate(pairwise(step.query_starts.tolist()))
        batch = [Request(i, end - first, causal=step.causal[i]) for i, (first, end) in ranges]
        causal = False
    attend(view, batch, queries[rows], out=out[rows], causal=causal, **_reach(window), **options)
    for rows, request in _image_requests(step):
        attend(view, request, queries[rows], out=out[rows], window=window, **options)


def attend_packed(
    keys: torch.Tensor,
    values: torch.Tensor,
    step: Step,
    queries: torch.Tensor,
    out: torch.Tensor,
    window: int | None,
    options: Mapping[str, Any],
) -> None:
    """An encoder has no cache: each request sees the keys of its own rows."""
    rows = slice(int(step.query_starts[-1]))
    view, batch = View(keys[rows], values[rows]), Batch(step.query_starts, step.query_starts)
    causal = step.causal is True
    attend(view, batch, queries[rows], out=out[rows], causal=causal, **_reach(window), **options)
