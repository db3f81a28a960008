"""One row of a cache's layers, as a prompt file.

A file has only stored tokens and their ids. Up to three notes follow the model's name in it:

- SAMPLED, with the cache's `sample_below`, unless that is 0;
- RELAXED, if relaxed arithmetic had a part in the tokens;
- PADDED, if the row has padding that is not stored. It lists each run of padding as its first
  position, its end and its id, or UNKNOWN if the run has several ids.
"""

import json
import os
from collections.abc import Sequence
from dataclasses import dataclass, replace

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
from ._history import UNKNOWN, Marks
from ._layer import Layer
from ._padding import Padding

PADDED = "\nkvattn.transformers padding: "
SAMPLED = "\nkvattn.transformers sample_below: "
RELAXED = "\nkvattn.transformers arithmetic: relaxed"
LONGEST_NAME = 4096  # bytes, in a file

Path = str | os.PathLike[str]


@dataclass(frozen=True)
class Notes:
    """How a file's tokens were computed, or the most that a cache accepts."""

    model: str
    sample_below: float
    is_relaxed: bool

    @classmethod
    def parse(cls, text: str) -> "Notes":
        text, relaxed, _ = text.partition(RELAXED)
        model, _, share = text.partition(SAMPLED)
        return cls(model, float(share or 0), bool(relaxed))

    def text(self) -> str:
        sampled = SAMPLED + repr(self.sample_below) if self.sample_below else ""
        return self.model + sampled + (RELAXED if self.is_relaxed else "")

    def check_against(self, accepted: "Notes", path: str) -> None:
        if accepted.model and accepted.model != self.model:
            raise FileError(
                f"kvattn: {path} is for the model {self.model!r}, not {accepted.model!r}"
            )
        if self.sample_below > accepted.sample_below:
            raise FileError(
                f"kvattn: {path} is from a cache that sampled its values, which changes later "
                f"keys; to accept that, load it in one with sample_below={self.sample_below}"
            )
        if self.is_relaxed and not accepted.is_relaxed:
            raise FileError(
                f"kvattn: {path} was computed with relaxed arithmetic, which changes later keys; "
                "to accept that, load it in a cache with arithmetic='relaxed'"
            )


def save_row(
    path: Path, layers: Sequence[Layer], row: int, notes: Notes, fingerprint: int, ids: Marks | None
) -> None:
    caches = [layer.paged for layer in layers]
    runs = layers[0].held.padding.rows[row]
    if any(layer.held.padding.rows[row] != runs for layer in layers):
        raise ArgumentError(f"kvattn: the layers differ on the padding of row {row}; save another")
    model = notes.text()
    if runs:
        note = [(a, b, UNKNOWN if ids is None else _only_id(ids[a:b])) for a, b in runs]
        model += PADDED + json.dumps(note, separators=(",", ":"))
        if len(model.encode()) > LONGEST_NAME:
            raise ArgumentError(
                f"kvattn: row {row} has {len(runs)} runs of padding, which do not fit in a file "
                "beside the model's name"
            )
    if ids is not None:
        ids = ids[layers[0].held.padding.is_stored(0, len(ids))[row]]
    save_prompt(path, caches, row, model=model, fingerprint=fingerprint, tokens=ids)


def _only_id(ids: Marks) -> int:
    return max(int(ids[0]), UNKNOWN) if (ids == ids[0]).all() else UNKNOWN


def load_row(
    path: Path, layers: Sequence[Layer], accepted: Notes, fingerprint: int, match: Marks | None
) -> tuple[PromptInfo, Notes]:
    """Fills layers of one row. Its result counts the padding too."""
    info = _load_either_form(path, layers, fingerprint, match)
    caches = [layer.paged for layer in layers]
    name, _, note = info.model.partition(PADDED)
    notes = Notes.parse(name)
    notes.check_against(accepted, os.fspath(path))
    runs: list[tuple[int, int, int]] = json.loads(note or "[]")
    padding, ids = Padding((tuple((a, b) for a, b, _ in runs),)), list(info.tokens)
    for a, b, pad in runs if ids else ():
        ids[a:a] = [pad] * (b - a)
    if runs and match is not None:
        saved = np.array(ids[: len(match)], np.int64)
        shared = int(np.cumprod((match[: len(saved)] == saved) | (saved == UNKNOWN)).sum())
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
    return replace(info, length=with_padding(info.length), model=notes.model, tokens=ids), notes


def _load_either_form(
    path: Path, layers: Sequence[Layer], fingerprint: int, match: Marks | None
) -> PromptInfo:
    """The files of 0.2 have MLA's latents and their rotary parts apart, as keys and values."""
    try:
        return _load_growing(path, [layer.paged for layer in layers], fingerprint, match)
    except FileError as error:
        if not any(layer.form.is_latent for layer in layers):
            raise
        first = error
    for layer in layers:
        layer.start_with_latents_apart()
    try:
        return _load_growing(path, [layer.paged for layer in layers], fingerprint, match)
    except FileError as second:
        if str(second) != str(first):
            raise FileError(f"{first}. Taken as a file of 0.2: {second}") from None
        raise


def _double(cache: PagedCache) -> int:
    """Returns the bytes of a page. `bytes` also counts what is not in pages, such as f16 tails."""
    pages, before = cache.pages, cache.bytes
    cache.grow(2 * pages)
    return (cache.bytes - before) // pages


def _grow_for(path: Path, caches: Sequence[PagedCache]) -> None:
    """Makes room for twice the pages that a prompt file's size suggests."""
    sizes = [(cache.window, _double(cache)) for cache in caches]
    # Layers without a window all hold the whole prompt. The others may hold next to nothing.
    page_bytes = sum(size for window, size in sizes if not window) or sum(n for _, n in sizes)
    pages = 2 * os.path.getsize(path) // page_bytes
    for cache in caches:
        cache.grow(max(pages, cache.pages))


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
            _grow_for(path, caches)
