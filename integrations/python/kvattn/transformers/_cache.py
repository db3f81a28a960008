"""The cache of a whole model."""

import os
import weakref
from collections.abc import Sequence

import torch
from transformers import DynamicCache, EncoderDecoderCache, PreTrainedModel
from transformers.cache_utils import (
    CacheLayerMixin,
    DummyLayer,
    DynamicLayer,
    DynamicSlidingWindowLayer,
)

from .. import ArgumentError, CacheConfig, CapacityError, PromptInfo, load_prompt, save_prompt
from ._layer import Layer
from ._lazy import warn_of_fallback

Ids = Sequence[int] | torch.Tensor


class Cache(DynamicCache):
    """A transformers cache whose attention layers are kvattn's. Get one from `make_cache`."""

    def __init__(self, model: PreTrainedModel, config: CacheConfig, is_cross: bool = False) -> None:
        super().__init__(config=model.config)
        self._model = weakref.ref(model)  # which deepcopy does not follow
        shares_keys = any(self.is_dummy)
        for i, stock in enumerate(self.layers):
            if type(stock) in (DynamicLayer, DynamicSlidingWindowLayer):
                window = None if is_cross else getattr(stock, "sliding_window", None)
                # Chunks would free the keys that a later layer reuses.
                self.layers[i] = Layer(config, window, takes_chunks=not (shares_keys and window))
            elif isinstance(stock, CacheLayerMixin):
                name = type(stock).__name__
                warn_of_fallback(f"each {name} of the cache stays stock's, in the model's type")

    def crop(self, tokens_to_remove: int) -> None:
        """Removes -`tokens_to_remove` tokens from every layer, or from none."""
        for layer in self.layers:
            if isinstance(layer, Layer):
                layer.length_after_crop(tokens_to_remove)
        super().crop(tokens_to_remove)

    def save_prompt(
        self,
        path: str | os.PathLike[str],
        *,
        row: int = 0,
        model: str = "",
        tokens: Ids | None = None,
    ) -> None:
        """Saves a `row` of the batch as a prompt file, with a name for the model.

        `tokens` are that row's ids, for a later `match`. Any beyond the cache's length are left
        out, so the result of `generate` will do.
        """
        layers = self._own_layers()
        if not all(layer.is_initialized for layer in layers):
            raise ArgumentError("kvattn: the cache is empty; run the model on a prompt first")
        ids = None if tokens is None else tokens[: layers[0].length]
        save_prompt(path, [layer.pages for layer in layers], row, model=model, tokens=ids)

    def load_prompt(
        self, path: str | os.PathLike[str], *, model: str = "", match: Ids | None = None
    ) -> PromptInfo:
        """Replaces the cache's contents with a prompt file's, as a batch of one row.

        With `match`, it loads only the prefix that those ids share with the saved ones. That never
        includes their last, which `generate` must still run.
        """
        fresh = self._shaped_copy()
        layers = fresh._own_layers()
        caches = [layer.pages for layer in layers]
        while True:
            try:
                info = load_prompt(
                    path, caches, model=model, match=None if match is None else match[:-1]
                )
                break
            except CapacityError:  # growing takes only addresses, and fails when they run out
                for pages in caches:
                    pages.grow(4 * pages.pages)
        for layer in layers:
            layer.appended = layer.pages.length(0)
        self.layers = fresh.layers
        return info

    def _own_layers(self) -> list[Layer]:
        for layer in self.layers:
            if not isinstance(layer, Layer | DummyLayer):
                raise ArgumentError(f"kvattn: a prompt file cannot hold a {type(layer).__name__}")
        return [layer for layer in self.layers if isinstance(layer, Layer)]

    def _shaped_copy(self) -> "Cache":
        """A new cache whose layers know their shapes, from running the model on one token."""
        model = self._model()
        if model is None:
            raise ArgumentError("kvattn: the model of this cache no longer exists")
        fresh = Cache(model, self._own_layers()[0].config)
        with torch.no_grad():
            model(input_ids=torch.zeros(1, 1, dtype=torch.long), cache=fresh, use_cache=True)
        return fresh


class _EncoderDecoderCache(EncoderDecoderCache):
    """It starts afresh in each `generate`, as its keys belong to one output of the encoder.

    Speech models call `generate` once for each segment of long audio, with the same cache. Setting
    this attribute is all that `generate` tells a cache.
    """

    @property
    def _is_user_defined(self) -> bool:
        return True

    @_is_user_defined.setter
    def _is_user_defined(self, _: bool) -> None:
        self.reset()  # type: ignore[no-untyped-call]


def make_cache(
    model: PreTrainedModel, config: CacheConfig | str | None = None
) -> Cache | EncoderDecoderCache:
    """An empty cache for `model.generate(..., cache=)`, or for the model's forward pass.

    Each layer has its own shape and window, and grows as needed. `config` chooses formats and
    layouts, as in "kv_cache_precision=u8"; by default, keys and values keep the model's type.
    """
    if not hasattr(model, "config"):
        raise ArgumentError(f"kvattn: model is a {type(model).__name__}; it must be a model")
    if not isinstance(config, CacheConfig):
        config = CacheConfig() if config is None else CacheConfig.parse(config)
    if config.values_shared_with_keys:
        raise ArgumentError(
            "kvattn: transformers stores its values; leave out values_shared_with_keys"
        )
    if model.config.is_encoder_decoder:
        return _EncoderDecoderCache(Cache(model, config), Cache(model, config, is_cross=True))
    return Cache(model, config)
