"""A recurrent layer of stock's, or an unfinished pool, as the bytes that a ModelCache keeps."""

import copy
from collections.abc import Iterator, Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from transformers.cache_utils import LinearAttentionLayer

from ._compressed import CompressedLayer
from ._streams import INDEX

ALIGNMENT = 64


class StateForm:
    """Learnt from a layer that has run on one row."""

    def __init__(self, sample: LinearAttentionLayer) -> None:
        self._sample = sample
        self._places = []
        self.bytes = 0
        for states, key in _tensors_of(sample):
            self._places.append(slice(self.bytes, self.bytes + states[key].nbytes))
            self.bytes += -(-states[key].nbytes // ALIGNMENT) * ALIGNMENT

    def save(self, layer: LinearAttentionLayer, rows: Sequence[NDArray[np.uint8]]) -> None:
        for (states, key), place in zip(_tensors_of(layer), self._places, strict=True):
            for state, row in zip(states[key], rows, strict=True):
                _part(row, place, state).copy_(state)

    def load(
        self, _: object, rows: Sequence[NDArray[np.uint8]], length: int
    ) -> LinearAttentionLayer:
        layer = copy.deepcopy(self._sample)
        layer.cumulative_length_linear = torch.tensor(length)
        for (states, key), place in zip(_tensors_of(layer), self._places, strict=True):
            states[key] = torch.stack([_part(row, place, states[key][0]) for row in rows])
        return layer


class TailForm:
    """What a layer keeps of the tokens that it has yet to pool into an index key."""

    def __init__(self, sample: CompressedLayer) -> None:
        self._sample = sample.compression_tails[INDEX][0]
        self.bytes = self._sample.nbytes

    def save(self, layer: CompressedLayer, rows: Sequence[NDArray[np.uint8]]) -> None:
        for tail, row in zip(layer.compression_tails[INDEX], rows, strict=True):
            _part(row, slice(self.bytes), tail).copy_(tail)

    def load(
        self, layer: CompressedLayer, rows: Sequence[NDArray[np.uint8]], length: int
    ) -> CompressedLayer:
        tails = [_part(row, slice(self.bytes), self._sample) for row in rows]
        layer.compression_tails[INDEX] = torch.stack(tails)
        return layer


def _tensors_of(layer: LinearAttentionLayer) -> Iterator[tuple[dict[int, torch.Tensor], int]]:
    for states in (layer.conv_states, layer.recurrent_states):
        yield from ((states, key) for key in states if states[key] is not None)  # type: ignore[misc]


def _part(row: NDArray[np.uint8], place: slice, model: torch.Tensor) -> torch.Tensor:
    return torch.from_numpy(row[place]).view(model.dtype).view(model.shape)
