"""One forward pass of a model on a cache: all of it or nothing, with a record of its tokens."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from transformers import EncoderDecoderCache

from .. import Error
from ._cache import Cache
from ._history import History
from ._padding import Flags
from ._tracing import thread


def inputs_of(first: object, arguments: Mapping[str, Any]) -> torch.Tensor | None:
    """The embeddings or ids among a call's `first` positional argument and its named ones."""
    for each in (arguments.get("inputs_embeds"), arguments.get("input_ids"), first):
        if isinstance(each, torch.Tensor):
            return (
                each
                if each.dim() > 2 or (each.dim() == 2 and not each.is_floating_point())
                else None
            )
    return None


class Step:
    """Made before the pass. `outer` is what the model is given: the cache, or a pair with it."""

    def __init__(
        self, cache: Cache, outer: object, inputs: torch.Tensor | None, mask: object
    ) -> None:
        self.cache, self.caches = cache, [cache]
        self.pair = outer if isinstance(outer, EncoderDecoderCache) else None
        if self.pair is not None:
            self.was_updated = dict(self.pair.is_updated)
            if isinstance(cross := self.pair.cross_attention_cache, Cache):
                self.caches.append(cross)
            inputs = None  # they and the mask may be the encoder's
        for each in self.caches:
            each._check_usable()
        self.sizes = [
            (layer, layer.rows, layer.length) for each in self.caches for layer in each._layers
        ]
        self.before = cache._known()
        self.new = None if inputs is None else History.of(inputs, mask)
        self._tell(True, None if self.new is None else self._shown(self.new, mask))

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def commit(self) -> None:
        for layer, _, _ in self.sizes:
            layer.append_deferred()
        for layer, _, _ in self.sizes:
            layer.commit()
        self._tell(False, None)
        before, new = self.before, self.new
        if new is not None and before.length + new.length == self.cache.get_seq_length():
            self.cache._history = before.fitted(new.rows, before.length).then(new)
        else:
            self.cache._history = before

    def undo(self) -> None:
        """Takes the pass back. If that is not possible, the cache refuses further use."""
        self._tell(False, None)
        self.cache._history = self.before
        if self.pair is not None:
            self.pair.is_updated = self.was_updated
        is_lent = any(layer.is_initialized and layer.held.is_lent for layer, _, _ in self.sizes)
        if is_lent or (self.before.length == 0 and not any(length for _, _, length in self.sizes)):
            for each in self.caches:
                each._start_over()
            return
        self.cache._is_broken = True
        try:
            for layer, rows, length in self.sizes:
                layer.undo(rows, length)
        except Error:
            return
        self.cache._is_broken = bool(self.cache._blank_stock)  # their states have no way back

    def _tell(self, is_in_step: bool, shown: Flags | None) -> None:
        thread.is_in_step = is_in_step
        for each in self.caches:
            each._is_in_step, each._was_updated_by_hand = is_in_step, False
        for layer in self.cache._layers:
            layer.is_in_step, layer.step_mask = is_in_step, shown

    def _shown(self, new: History, mask: object) -> Flags | None:
        if mask is None:
            return np.broadcast_to(True, (new.rows, self.before.length + new.length))
        if isinstance(mask, torch.Tensor) and mask.dim() == 2:
            return mask.bool().numpy(force=True)
        return None
