"""One layer's keys and values in vLLM's blocks, and how a step's rows get to their slots."""

import functools
import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from .. import (
    ArgumentError,
    Batch,
    CacheConfig,
    PageBytes,
    PagedView,
    page_bytes,
    paged_view,
    write,
)
from .._arguments import PAGE_SIZES
from . import log

SMALLEST_PAGE = PAGE_SIZES[0]


def page_size_for(block_size: int) -> int:
    """A page holds a power of two of tokens. Other blocks, as in hybrid models, are a few pages."""
    if block_size % SMALLEST_PAGE:
        raise ArgumentError(
            f"kvattn: vLLM's block size is {block_size}; it must be a multiple of {SMALLEST_PAGE}"
        )
    return min(block_size & -block_size, PAGE_SIZES[-1])


def page_tables(block_tables: torch.Tensor, block_size: int) -> torch.Tensor:
    pages = block_size // page_size_for(block_size)
    if pages == 1:
        return block_tables
    within = torch.arange(pages, dtype=block_tables.dtype)
    return (block_tables[:, :, None] * pages + within).flatten(1)


@dataclass(frozen=True)
class Format:
    """What a layer stores for each token."""

    config: CacheConfig
    heads: int
    key_dim: int
    value_dim: int

    @property
    def shape(self) -> dict[str, int]:
        return {"heads": self.heads, "key_dim": self.key_dim, "value_dim": self.value_dim}

    def _page_bytes(self, page_size: int) -> PageBytes:
        try:
            return page_bytes(self.config, **self.shape, page_size=page_size)
        except ArgumentError as error:
            raise ArgumentError(f"{error} (KVATTN_VLLM came to {self.config})") from None

    @functools.cached_property
    def token_bytes(self) -> int:
        """vLLM sizes blocks by the token, so this covers the padding of a page of any size.

        It has six significant bits, so that a layer of twice the size gets just twice the bytes.
        If one's blocks did not divide the other's, vLLM would pad the smaller to the larger.
        """
        sizes = {tokens: self._page_bytes(tokens) for tokens in PAGE_SIZES}
        needs = [(size.keys + size.values) / tokens for tokens, size in sizes.items()]
        unit = max(1 << int(min(needs)).bit_length() >> 6, 4)  # 4 keeps the smallest page aligned
        return math.ceil(max(needs) / unit) * unit

    def view(self, pages: torch.Tensor, page_size: int) -> PagedView:
        """`pages` is [page][byte]. Each has its keys, and then its values."""
        size = self._page_bytes(page_size)
        keys, values = pages[:, : size.keys], pages[:, size.keys : size.keys + size.values]
        return paged_view(self.config, keys, values, **self.shape, page_size=page_size)


@dataclass(frozen=True)
class Runs:
    """Rows that go to successive slots of one page. `write` takes each run as a sequence."""

    rows: slice | torch.Tensor  # those that have a slot
    batch: Batch
    lengths: NDArray[np.int64]
    tables: NDArray[np.int64]


@functools.lru_cache(maxsize=16)
def _runs(slot_bytes: bytes, page_size: int) -> Runs | None:
    """The slots come as bytes, so that the layers of a step share the result."""
    slots = np.frombuffer(slot_bytes, np.int64)
    (rows,) = np.nonzero(slots >= 0)  # padding and rejected drafts have -1
    if not len(rows):
        return None
    slots = slots[rows]
    pages, offsets = np.divmod(slots, page_size)
    (firsts,) = np.nonzero((np.diff(slots, prepend=-2) != 1) | (offsets == 0))
    starts = np.append(firsts, len(slots))
    return Runs(
        rows=slice(len(rows)) if rows[-1] == len(rows) - 1 else torch.from_numpy(rows),
        batch=Batch(starts.astype(np.int32)),
        lengths=offsets[starts[1:] - 1] + 1,
        tables=pages[firsts, None],
    )


def _write(view: PagedView, runs: Runs, keys: torch.Tensor, values: torch.Tensor) -> None:
    view.lengths, view.tables = runs.lengths, runs.tables
    write(view, runs.batch, keys[runs.rows], values[runs.rows])


def _largest(precision: str | None) -> float:
    wide: dict[Any, torch.dtype] = {"f32": torch.float32, "bf16": torch.bfloat16}
    return torch.finfo(wide.get(precision, torch.float16)).max


class Pages:
    """`blocks` is vLLM's tensor for the layer: [block][1][token][its bytes, in any type]."""

    def __init__(self, name: str, form: Format, blocks: torch.Tensor) -> None:
        self.name, self.form, self.blocks = name, form, blocks
        self.page_size = page_size_for(blocks.shape[2])
        data = blocks.view(torch.uint8)
        is_split = self.page_size != blocks.shape[2]
        if (
            data.shape[1::2] != (1, form.token_bytes)
            or not (data if is_split else data[0]).is_contiguous()
        ):
            raise ArgumentError(
                f"kvattn: vLLM gave {name} blocks of {tuple(data.shape)} bytes with strides "
                f"{data.stride()}, which cannot hold pages of {form.token_bytes} bytes a token"
            )
        self.data = data.view(-1, self.page_size * form.token_bytes)
        self.view = form.view(self.data, self.page_size)
        self.has_warned = False

    def store(self, keys: torch.Tensor, values: torch.Tensor, slots: torch.Tensor) -> None:
        """Writes row i to slot `slots[i]`, unless that is negative."""
        slots = slots[: len(keys)].long()
        if (runs := _runs(slots.numpy().tobytes(), self.page_size)) is None:
            return
        try:
            _write(self.view, runs, keys, values)
        except ArgumentError as error:
            self._store_bad_rows(runs, keys[: len(slots)], values[: len(slots)], slots)
            if not self.has_warned:
                self.has_warned = True
                is_finite = keys.isfinite().all() and values.isfinite().all()
                log.warning(
                    "%s (in %s). Large numbers are clamped, and a request with a NaN or an "
                    "infinity gets NaN%s",
                    error,
                    self.name,
                    ". KVATTN_VLLM=bf16 has a wider range" if is_finite else " in any format",
                )

    def _store_bad_rows(
        self, runs: Runs, keys: torch.Tensor, values: torch.Tensor, slots: torch.Tensor
    ) -> None:
        """`write` refuses what a format cannot hold, but an error would end every request.

        If the rows were not at fault, the write here raises the same error.
        """
        config = self.view.config
        held = [
            rows.float().nan_to_num().clamp(-_largest(precision), _largest(precision))
            for rows, precision in (
                (keys, config.key_cache_precision),
                (values, config.value_cache_precision),
            )
        ]
        _write(self.view, runs, *held)

        is_finite = torch.cat([keys, values], dim=2).isfinite().flatten(1).all(dim=1)
        bad = slots[~is_finite & (slots >= 0)]
        for page in set((bad // self.page_size).tolist()):
            offsets = bad[bad // self.page_size == page] % self.page_size
            self.data[page, self._bytes_of(offsets)] = 0xFF  # NaN, as a float or as a scale

    def _bytes_of(self, offsets: torch.Tensor) -> torch.Tensor:
        """Marks those tokens' bytes in a page: what a write makes equal in two unlike pages."""
        pair = torch.zeros(2, self.data.shape[1], dtype=torch.uint8)
        pair[1] = 0xFF
        slots = torch.cat([offsets, offsets + self.page_size])
        runs = _runs(slots.numpy().tobytes(), self.page_size)
        assert runs is not None
        form = self.form
        rows = [torch.zeros(len(slots), form.heads, dim) for dim in (form.key_dim, form.value_dim)]
        _write(form.view(pair, self.page_size), runs, *rows)
        return pair[0] == pair[1]
