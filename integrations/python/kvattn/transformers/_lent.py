"""A batch's rows as sequences of a ModelCache, and each layer's view of them."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from .. import ArgumentError, PagedCache, Request, Step, StepIndex
from ._cache import Cache
from ._compressed import CompressedLayer
from ._layer import Layer
from ._padding import Flags, Padding
from ._rows import New, Options, PagedRows, Pair, Rows, Write
from ._store import Place, Store
from ._streams import INDEX, PagedStream, Stream, StreamForm

Ids = NDArray[np.int64]


class Batch:
    """Each row is a live sequence, without its left padding. It lends them to a `cache`'s layers.

    `length` counts positions, as transformers does.
    """

    def __init__(
        self, store: Store, cache: Cache, sequences: list[int], pads: list[int], length: int
    ) -> None:
        self.store, self.sequences, self.pads, self.length = store, sequences, pads, length
        self.step: Step | None = None
        self.keeps_new = False  # whether any layer may be read again within its step
        self.padding = self._padding_at(length)  # with that of an open step
        self._end = length
        self._requests: dict[int, tuple[list[Request], list[Request]]] = {}
        self._lacks_states = length > 0
        for i, place in store.places.items():
            layer = _layer(cache, i)
            layer.hold(place.form, LentRows(self, place), defers=True)
            if isinstance(layer, CompressedLayer) and place.index is not None:
                layer.hold_index(LentIndex(self, place.number, place.index))

    def begin(self, cache: Cache, ids: Ids) -> None:
        """Takes [batch][token]. Raises CapacityError, and nothing has then changed."""
        firsts = [max(pad - self.length, 0) for pad in self.pads]
        pairs = zip(self.sequences, firsts, strict=True)
        requests = [Request(each, ids.shape[1] - first) for each, first in pairs]
        tokens = np.concatenate([row[first:] for row, first in zip(ids, firsts, strict=True)])
        self.step = step = self.store.cache.begin(requests, tokens)
        self._end = self.length + ids.shape[1]
        self.padding = self._padding_at(self._end)
        for i, (number, form) in self.store.states.items() if self._lacks_states else ():
            rows = [step.state(number, each) for each in self.sequences]
            layer: Any = cache.layers[i]
            cache.layers[i] = form.load(layer, rows, self.length)
        self._lacks_states = False

    def commit(self, cache: Cache) -> None:
        assert self.step is not None
        for i, (number, form) in self.store.states.items():
            layer: Any = cache.layers[i]
            form.save(layer, [self.step.state(number, each) for each in self.sequences])
        self.step.commit()
        self.step, self.length = None, self._end
        self._requests.clear()

    def undo(self) -> None:
        if self.step is not None:
            self.step.undo()
        self.step = None

    def truncate(self, length: int) -> None:
        for sequence, pad in zip(self.sequences, self.pads, strict=True):
            self.store.cache.truncate(sequence, max(length - pad, 0))
        self.length = length

    def reorder(self, parents: Sequence[int]) -> None:
        """A beam that ends is not kept, as each step has some. CapacityError changes nothing."""
        cache, old = self.store.cache, list(self.sequences)
        new: list[int] = []
        try:
            for parent in parents:
                if (sequence := old[parent]) in new:
                    cache.fork(old[parent], sequence := next(self.store.ids))
                new.append(sequence)
            self.sequences[:], self.pads = new, [self.pads[parent] for parent in parents]
        finally:
            for sequence in {*old, *new} - {*self.sequences}:
                cache.truncate(sequence, 0)
                cache.release(sequence)

    def copy_out(self, cache: Cache) -> None:
        """Gives each layer its tokens in memory of its own."""
        for i, place in self.store.places.items():
            layer = _layer(cache, i)
            lent = layer.settled()
            own = PagedRows(place.form, lent.count, layer.sliding_window)
            own.make_room(lent.length)
            for row, sequence in enumerate(self.sequences):
                self.store.cache.copy_to(place.number, sequence, own.paged, row)
            own.length, own.padding = lent.length, lent.padding
            layer.hold(place.form, own, defers=lent.padding.end > 0)
            if isinstance(layer, CompressedLayer) and place.index is not None:
                index = PagedStream(place.index, lent.count, layer.config)
                for row, sequence in enumerate(self.sequences):
                    keys = torch.from_numpy(self.store.cache.read_index(place.number, sequence))
                    index.append([row], keys.transpose(0, 1))
                layer.streams[INDEX] = index

    def open_step(self) -> Step:
        if self.step is None:
            raise ArgumentError("kvattn: this cache serves only the forward passes of its generate")
        return self.step

    def in_sequences(self, requests: list[Request]) -> list[Request]:
        """From requests that name rows. Most layers have the same."""
        if (known := self._requests.get(id(requests))) is None:
            own = [replace(each, sequence=self.sequences[each.sequence]) for each in requests]
            known = self._requests[id(requests)] = requests, own
            if len(self._requests) > 2:  # they may have biases
                del self._requests[next(iter(self._requests))]
        return known[1]

    def _padding_at(self, length: int) -> Padding:
        return Padding(tuple(((0, pad),) if pad else () for pad in self.pads)).cropped(length)


def _layer(cache: Cache, number: int) -> Layer:
    layer = cache.layers[number]
    assert isinstance(layer, Layer)
    return layer


class LentRows(Rows):
    """The `Batch` forks and cuts all layers at once, so this only keeps count."""

    is_lent = True

    def __init__(self, batch: Batch, place: Place) -> None:
        super().__init__(place.form, len(batch.sequences))
        self.length, self.padding = batch.length, batch.padding
        self._batch, self._place, self._cache = batch, place, batch.store.cache
        self._new: Pair | None = None  # the open step's tokens, which the cache cannot read yet

    @property
    def paged(self) -> PagedCache:
        raise ArgumentError(
            "kvattn: while generate runs, the cache that enable gave it serves only the model's "
            "forward passes; pass cache=make_cache(model)"
        )

    def padding_after(self, shown: Flags | None, first: int, new: int) -> Padding:
        return self._batch.padding

    def append(
        self, keys: torch.Tensor, values: torch.Tensor, padding: Padding, write: Write | None
    ) -> None:
        super().append(keys, values, self._batch.padding, write)
        if self._place.reader is not None or self._batch.keeps_new or self._form.is_latent:
            self._new = keys, values

    def end_checkpoint(self, goes_back: bool = False) -> None:
        self._new = None

    def append_and_attend(
        self, requests: list[Request], new: New, query: torch.Tensor, options: Options
    ) -> object:
        own = self._batch.in_sequences(requests)
        return self._batch.open_step().attend_with(own, self._place.number, *new, query, **options)

    def attend(self, requests: list[Request], query: torch.Tensor, options: Options) -> object:
        if self._place.reader is None:
            return super().attend(requests, query, options)
        own = self._batch.in_sequences(requests)
        return self._batch.open_step().attend_with(
            own, self._place.reader, None, None, query, accept_coded_past=True, **options
        )

    def read(self, row: int, first: int, keys: torch.Tensor, values: torch.Tensor) -> None:
        old = keys.shape[1]
        if self._new is not None:
            start, end = self._batch.length, first + old
            old = min(max(start - first, 0), old)
            for whole, new in zip((keys, values), self._new, strict=True):
                whole[:, old:] = new[row, :, max(first - start, 0) : max(end - start, 0)]
        super().read(row, first, keys[:, :old], values[:, :old])

    def can_truncate(self, length: int) -> bool:
        rows = enumerate(self._batch.sequences)
        return all(
            self._cache.can_truncate(each, self.padding.stored_before(row, length))
            for row, each in rows
        )

    def _store(self, batch: Sequence[int | Request], new: New, write: Write | None) -> None:
        write(new) if write else self._batch.open_step().append(self._place.number, *new)

    def _read(self, row: int, first: int, end: int, out: Pair) -> None:
        self._cache.read(self._place.number, self._batch.sequences[row], first, end, out=out)


class LentIndex(Stream):
    """It has only the keys that are final, and serves only within a step."""

    is_lent = True

    def __init__(self, batch: Batch, number: int, form: StreamForm) -> None:
        super().__init__(form, len(batch.sequences))
        self._batch, self._number = batch, number
        self._new: list[torch.Tensor] = []  # the step's, which the cache cannot read yet
        self._ends: Sequence[int] = ()

    def place(self) -> tuple[StepIndex, Sequence[int]]:
        return self._batch.open_step().index(self._number), self._batch.sequences

    def length(self, row: int) -> int:
        return self._ends[row]

    def read(self, row: int) -> torch.Tensor:
        new, sequence = self._new[row], self._batch.sequences[row]
        old = self._batch.store.cache.read_index(
            self._number, sequence, 0, self._ends[row] - len(new)
        )
        return torch.cat([torch.from_numpy(old[:, 0]), new.float()])

    def write(self, states: torch.Tensor, firsts: Sequence[int], ends: Sequence[int]) -> None:
        counts = [end - first for first, end in zip(firsts, ends, strict=True)]
        keys = torch.cat([row[:count] for row, count in zip(states, counts, strict=True)])
        self._batch.open_step().append_index(self._number, keys[:, None])
        self._new, self._ends = list(torch.split(keys, counts)), ends
