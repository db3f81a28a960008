"""The cache of a whole model."""

import copy
import weakref
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NoReturn

import torch
from transformers import DynamicCache, EncoderDecoderCache, PreTrainedModel
from transformers.cache_utils import (
    CacheLayerMixin,
    DummyLayer,
    DynamicCompressedLayer,
    DynamicLayer,
    DynamicSlidingWindowCompressedLayer,
    DynamicSlidingWindowLayer,
)

from .. import ArgumentError, CacheConfig, PromptInfo
from ._compressed import CompressedLayer
from ._fingerprint import fingerprint
from ._history import History, Marks
from ._layer import Layer
from ._prompts import Notes, Path, load_row, save_row
from ._trade import Trade, is_relaxed
from ._warning import warn_of_fallback

if TYPE_CHECKING:
    from ._loan import Loan

Ids = Sequence[int] | torch.Tensor
Configs = CacheConfig | tuple[CacheConfig, ...]  # for all layers, or for each
OURS: dict[type, type[Layer]] = {
    DynamicLayer: Layer,
    DynamicSlidingWindowLayer: Layer,
    DynamicCompressedLayer: CompressedLayer,
    DynamicSlidingWindowCompressedLayer: CompressedLayer,
}


def config_of(configs: Configs, layer: int) -> CacheConfig:
    return configs[layer] if isinstance(configs, tuple) else configs


def _one_row(name: str, ids: Ids) -> Marks:
    row = torch.as_tensor(ids).squeeze()
    if row.dim() > 1:
        raise ArgumentError(f"kvattn: {name} has shape {tuple(row.shape)}; pass the ids of one row")
    return row.reshape(-1).numpy(force=True) if row.numel() else row.long().reshape(-1).numpy()


class Cache(DynamicCache):
    """A transformers cache whose attention layers are kvattn's. Get one from `make_cache`.

    `generate` compares a prompt with the ids or embeddings that filled the cache, and with their 2D
    mask. As stock's does, the cache trusts the rest: images, 4D masks, `position_ids`, token types,
    and keys from `update`. You may also pass only the new ids, with a mask that covers the old too.
    A cache of one row serves several beams or samples, but if some of its layers stay stock's,
    `generate` then runs the whole prompt again.

    A forward pass that raises an exception is undone. Layers that stay stock's cannot be, so such a
    cache then refuses steps until `reset()`, or a `generate` with all the ids. So does a cache in
    which your own calls have added tokens to only some layers.

    A layer's `keys` and `values` are read-only. Padding that is not stored reads as zeros there.

    It has stock's constructor, which some models call themselves.
    """

    _layers: Sequence[Layer] = ()  # those of `layers` that are ours
    _config: Configs | None = None  # None until it has taken over
    _trade = Trade()
    _has_relaxed_tokens = False  # some may come from relaxed arithmetic, in any part of the model
    _loan: "Loan | None" = None  # while `generate` runs it on an enabled model's ModelCache
    _history = History.unknown(0, 0)  # it may be too long or short, or have its rows unrepeated
    _is_broken = False  # a step failed, and could not be undone
    _is_in_step = False
    _was_updated_by_hand = False  # since the last step, so perhaps in only some layers
    _short_rope = 0  # LongRoPE turns all keys in another way once there are more than so many
    _prompt_length: int | None = None  # while `generate` goes on from a part of its prompt

    def _take_over(
        self, model: PreTrainedModel, config: Configs, is_cross: bool, trade: Trade
    ) -> "Cache":
        """Replaces stock's attention layers."""
        if isinstance(config, tuple) and len(config) != len(self.layers):
            raise ArgumentError(
                f"kvattn: config has {len(config)} entries; it must have one for each of the "
                f"model's {len(self.layers)} layers"
            )
        self._model = weakref.ref(model)  # which deepcopy does not follow
        self._config, self._trade = config, trade
        text = model.config.get_text_config(decoder=True)
        rope = getattr(text, "rope_parameters", None) or {}
        if rope.get("rope_type") == "longrope":
            self._short_rope = rope["original_max_position_embeddings"]
        self._blank_stock = {}
        for i, stock in enumerate(self.layers):
            if kind := OURS.get(type(stock)):
                window = None if is_cross else getattr(stock, "sliding_window", None)
                own = text.per_layer_config[i] if text.is_heterogeneous else text
                rank = getattr(own, "kv_lora_rank", None)
                self.layers[i] = kind(config_of(config, i), window, is_cross, rank)
            elif not isinstance(stock, DummyLayer):
                self._blank_stock[i] = copy.deepcopy(stock)
                if isinstance(stock, CacheLayerMixin):
                    name = type(stock).__name__
                    warn_of_fallback(f"each {name} of the cache stays stock's, in the model's type")
        self._layers = [layer for layer in self.layers if isinstance(layer, Layer)]
        for layer in self._layers:
            layer.trade = trade
        return self

    def update(
        self,
        key_states: torch.Tensor,
        value_states: torch.Tensor,
        layer_idx: int,
        *args: object,
        **kwargs: object,
    ) -> tuple[torch.Tensor, torch.Tensor]:
        if not self._is_in_step:
            self._change_by_hand()
        return super().update(key_states, value_states, layer_idx, *args, **kwargs)

    def update_compressed_states(
        self,
        states: torch.Tensor,
        layer_idx: int,
        *args: Any,  # noqa: ANN401
        **kwargs: Any,  # noqa: ANN401
    ) -> torch.Tensor:
        if not isinstance(layer := self.layers[layer_idx], CompressedLayer):
            return super().update_compressed_states(states, layer_idx, *args, **kwargs)
        if not self._is_in_step:
            self._change_by_hand()
        return layer.update_compressed_states(states, *args, **kwargs)  # type: ignore[no-any-return]

    def get_compression_tail(self, layer_idx: int, name: str = "indexer") -> torch.Tensor | None:
        if not isinstance(layer := self.layers[layer_idx], CompressedLayer):
            return super().get_compression_tail(layer_idx, name)
        return layer.compression_tails.get(name)

    def reset(self) -> None:
        """Empties the cache."""
        if self._loan is not None:
            self._loan.reset()
        super().reset()  # type: ignore[no-untyped-call]
        self._history, self._is_broken = History.unknown(0, 0), False
        self._has_relaxed_tokens = False

    def crop(self, tokens_to_remove: int) -> None:
        """Removes -`tokens_to_remove` tokens from every layer, or from none.

        A sliding layer can always take back its last 128 tokens, and after
        `activate_past_recording()` all since the last `crop`. A layer that pools its index keys
        needs that call first. LongRoPE's keys depend on the text's length, so a cut to its original
        length or less leaves nothing to reuse.
        """
        self._check_usable()
        for layer in self._layers:
            layer.check_crop(tokens_to_remove)
        # Stock's layers go first, as they cannot be asked whether they will refuse.
        for each in sorted(self.layers, key=lambda layer: isinstance(layer, Layer)):
            each.crop(tokens_to_remove)  # type: ignore[union-attr]
        self._history = self._known()
        if self._loan is not None:
            self._loan.truncate(self._history.length)

    def reorder_cache(self, beam_idx: torch.LongTensor) -> None:
        known = self._known()
        if self._loan is not None:
            self._loan.reorder(beam_idx.tolist())
        super().reorder_cache(beam_idx)
        self._history = known.of_rows(beam_idx.tolist()) if known.length else known

    def batch_select_indices(self, indices: torch.Tensor) -> None:
        self._end_loan()
        known = self._known()
        super().batch_select_indices(indices)
        if known.length:
            self._history = known.of_rows(torch.arange(known.rows)[indices].tolist())

    def batch_repeat_interleave(self, repeats: int) -> None:
        self._end_loan()
        known = self._known()
        super().batch_repeat_interleave(repeats)
        self._history = known.fitted(known.rows * repeats, known.length)

    def save_prompt(
        self, path: Path, *, row: int = 0, model: str = "", tokens: Ids | None = None
    ) -> None:
        """Saves a `row` of the batch as a prompt file, with a name for the model.

        `tokens` are that row's ids, for a later `match`; by default, those that the model was
        given. Any beyond the cache's length are left out, so a row of `generate`'s result will do.
        If the file has no ids, `generate` trusts that a prompt continues it. It always trusts that
        the mask is the same.

        The file has room for about 200 runs of padding that is not stored. A run of several
        different ids comes back as -1, which matches any. Saving reads all the model's weights for
        their fingerprint, which is the same in float32 and in bfloat16.
        """
        self._check_usable()
        layers, known = self._savable_layers(), self._known()
        if not layers or not all(layer.is_initialized for layer in layers):
            raise ArgumentError("kvattn: the cache is empty; run the model on a prompt first")
        if layers[0].has_beams:
            raise ArgumentError(
                "kvattn: after a beam search, the cache holds the unfinished beams and not the "
                "results; save it before the search"
            )
        if not 0 <= row < known.rows:
            raise ArgumentError(f"kvattn: row is {row}; the cache has rows 0 to {known.rows - 1}")
        seen = known.ids(row)
        ids = seen if tokens is None else _one_row("tokens", tokens)[: known.length]
        if len(ids) < len(seen) or ((ids != seen) & (seen >= 0)).any():
            raise ArgumentError(f"kvattn: tokens are not the {len(seen)} ids that row {row} holds")
        is_stored = layers[0].held.padding.is_stored(0, len(seen))[row]
        has_ids = tokens is not None or (seen[is_stored] >= 0).all()
        weights = fingerprint(self._living_model())
        notes = Notes(model, self._trade.sample_below, self._has_relaxed_tokens)
        save_row(path, layers, row, notes, weights, ids if has_ids else None)

    def load_prompt(self, path: Path, *, model: str = "", match: Ids | None = None) -> PromptInfo:
        """Replaces the cache's contents with a prompt file's, as a batch of one row.

        With `match`, it loads only the prefix that those ids share with the saved ones. That never
        includes their last, which `generate` must still run. A file from other weights is refused,
        and so is one with a higher `sample_below`, or with relaxed arithmetic if this has none.
        A file without a fingerprint loads in any model of its shape.

        The cache must have the file's formats. Loading reads all the model's weights, and runs it
        on one token to learn its layers' shapes.
        """
        ids = None if match is None else _one_row("match", match)[:-1]
        self._savable_layers()
        fresh, weights = self._shaped_copy(), fingerprint(self._living_model())
        accepted = Notes(model, self._trade.sample_below, self._is_relaxed())
        info, notes = load_row(path, fresh._layers, accepted, weights, ids)
        for old, new in zip(self._layers, fresh._layers, strict=True):
            new.record_past = old.record_past
        self.layers, self._layers, self._is_broken = fresh.layers, fresh._layers, False
        self._has_relaxed_tokens = notes.is_relaxed
        self._history = History.unknown(1, len(info.tokens))
        self._history.ids(0)[:] = info.tokens
        return info

    def _change_by_hand(self) -> None:
        self._end_loan()
        self._check_usable(may_be_uneven=True)
        self._was_updated_by_hand = True
        self._has_relaxed_tokens |= self._is_relaxed()

    def _is_relaxed(self) -> bool:
        """Whether the tokens that it gets now may come from relaxed arithmetic."""
        model = None if self._config is None else self._model()
        return self._trade.arithmetic == "relaxed" or (
            model is not None and is_relaxed(model.config)
        )

    def _end_loan(self) -> None:
        if self._loan is not None:
            self._loan.end(obstacle="the cache was used outside the model's forward pass")

    def _known(self) -> History:
        """The history of just the tokens that it holds."""
        rows = max((layer.rows for layer in self._layers), default=self._history.rows)
        known = self._history.fitted(rows, int(self.get_seq_length()))
        return known.stale() if known.length <= self._short_rope < self._history.length else known

    def _start_over(self) -> None:
        """As `reset`, but stock's layers also forget the size of their batch."""
        for i, blank in self._blank_stock.items():
            self.layers[i] = copy.deepcopy(blank)
        self.reset()

    def _is_usable(self, may_be_uneven: bool = False) -> bool:
        must_be_even = self._was_updated_by_hand and not may_be_uneven
        if must_be_even and len({layer.length for layer in self._layers}) > 1:
            return False
        return not (self._is_broken or any(layer.has_failed for layer in self._layers))

    def _check_usable(self, may_be_uneven: bool = False) -> None:
        if not self._is_usable(may_be_uneven):
            raise ArgumentError(
                "kvattn: an earlier step failed after it had changed some of the cache's layers; "
                "reset() the cache, or make a new one"
            )

    def _savable_layers(self) -> Sequence[Layer]:
        for layer in self.layers:
            if type(layer) not in (Layer, DummyLayer):
                raise ArgumentError(f"kvattn: a prompt file cannot hold a {type(layer).__name__}")
        return self._layers

    def _living_model(self) -> PreTrainedModel:
        model = self._model()
        if model is None:
            raise ArgumentError("kvattn: the model of this cache no longer exists")
        return model

    def _shaped_copy(self) -> "Cache":
        """A new cache whose layers know their shapes, from running the model on one token."""
        model = self._living_model()
        assert self._config is not None
        fresh = Cache(config=model.config)._take_over(model, self._config, False, self._trade)
        with torch.no_grad():
            model(input_ids=torch.zeros(1, 1, dtype=torch.long), cache=fresh, use_cache=True)
        return fresh


class PairOfCaches(EncoderDecoderCache):
    """The cache of an encoder-decoder model."""

    def __setattr__(self, name: str, value: object) -> None:
        own = getattr(self, "self_attention_cache", None)
        if name == "cross_attention_cache" and isinstance(value, Cache) and isinstance(own, Cache):
            assert own._config is not None
            value._take_over(own._living_model(), own._config, is_cross=True, trade=own._trade)
        super().__setattr__(name, value)

    def save_prompt(self, *args: object, **kwargs: object) -> NoReturn:
        raise ArgumentError("kvattn: an encoder-decoder model's cache has no prompt files")

    load_prompt = save_prompt
