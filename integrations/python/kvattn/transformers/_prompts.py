"""One row of a cache's layers, as a prompt file.

A file has only stored tokens and their ids. If the row has padding that is not stored, a note after
the model's name lists its runs, each as its first position, its end and its id.
"""

import json
import os
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from .. import (
    ArgumentError,
    CapacityError,
    FileError,
    PagedCache,
    PromptInfo,
    load_prompt,
    save_prompt,
)
from ._history import Marks
from ._layer import Layer
from ._padding import Padding

NOTE = "\nkvattn.transformers padding: "

Path = str | os.PathLike[str]


def save_row(
    path: Path, layers: Sequence[Layer], row: int, model: str, fingerprint: int, ids: Marks | None
) -> None:
    caches = [layer.paged for layer in layers]
    runs = layers[0].held.padding.rows[row]
    if any(layer.held.padding.rows[row] != runs for layer in layers):
        raise ArgumentError(f"kvattn: the layers differ on the padding of row {row}; save another")
    if runs:
        note = [(a, b, 0 if ids is None else int(ids[a])) for a, b in runs]
        model += NOTE + json.dumps(note, separators=(",", ":"))
    if ids is not None:
        ids = ids[layers[0].held.padding.is_stored(0, len(ids))[row]]
    save_prompt(path, caches, row, model=model, fingerprint=fingerprint, tokens=ids)


def load_row(
    path: Path, layers: Sequence[Layer], model: str, fingerprint: int, match: Marks | None
) -> PromptInfo:
    """Fills layers of one row. Its result counts the padding too."""
    caches = [layer.paged for layer in layers]
    info = _load_growing(path, caches, fingerprint, match)
    name, _, note = info.model.partition(NOTE)
    if model and model != name:
        raise FileError(f"kvattn: {os.fspath(path)} is for the model {name!r}, not {model!r}")
    runs: list[tuple[int, int, int]] = json.loads(note or "[]")
    padding, ids = Padding((tuple((a, b) for a, b, _ in runs),)), list(info.tokens)
    for a, b, pad in runs if ids else ():
        ids[a:a] = [pad] * (b - a)
    if runs and match is not None:
        shared = min(len(ids), len(match))
        shared = int(np.cumprod(match[:shared] == ids[:shared]).sum())
        stored = np.array(info.tokens[: padding.stored_before(0, shared)], np.int64)
        info = _load_growing(path, caches, fingerprint, stored)

    def with_padding(length: int) -> int:
        for a, b, _ in runs:
            if a < length or (a == length and match is None):
                length += b - a
        return length

    for layer, cache in zip(layers, caches, strict=True):
        layer.length = layer.held.length = with_padding(cache.length(0))
        layer.held.padding = padding.cropped(layer.length)
    return replace(info, length=with_padding(info.length), model=name, tokens=ids)


def _pages_in_file(path: Path, caches: Sequence[PagedCache]) -> int:
    """An estimate of the pages in the longest layer of a prompt file, from the file's size."""
    # Layers without a window all hold the whole prompt. The others may hold next to nothing.
    whole = [cache for cache in caches if not cache.window] or caches
    page_bytes = sum(cache.bytes // cache.pages for cache in whole)
    # Doubled, as `bytes` also counts what is not in pages, such as a compact format's f16 tail.
    return 2 * os.path.getsize(path) // page_bytes


def _load_growing(
    path: Path, caches: Sequence[PagedCache], fingerprint: int, match: Marks | None
) -> PromptInfo:
    """Loads a prompt file, and grows the caches if they are too small for it.

    Each attempt verifies the whole file, so the second one should be the last. Unused pages take
    no memory. If the system has too little, `grow` raises an error, which ends the loop.
    """
    while True:
        try:
            return load_prompt(path, caches, fingerprint=fingerprint, match=match)
        except CapacityError:
            pages = _pages_in_file(path, caches)
            for cache in caches:
                cache.grow(max(pages, 2 * cache.pages))
