"""The ModelCache that serves a model, whose layers are learnt by running it on a few tokens."""

import contextlib
import copy
import inspect
import itertools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from transformers import PreTrainedModel
from transformers.cache_utils import DummyLayer, LinearAttentionLayer

from .. import CacheConfig, LayerSpec, ModelCache, layer_spec, reader_spec, state_spec
from ._cache import Cache, Configs, config_of
from ._compressed import CompressedLayer
from ._layer import Layer
from ._rows import SLACK, Form
from ._snapshot import Snapshot
from ._states import StateForm, TailForm
from ._streams import INDEX, StreamForm
from ._trade import Trade

TRIAL = 4  # tokens


class Unshareable(Exception):
    """Its text says why a call cannot use the store."""


@dataclass(frozen=True)
class Place:
    """A layer of attention in the ModelCache."""

    form: Form
    number: int
    reader: int | None  # it stands for all layers that attend to this one's keys
    index: StreamForm | None


class Store:
    """Its `places` and `states` are by the layers' numbers in the model."""

    def __init__(self, sample: Cache, configs: Configs, budget: int) -> None:
        self.configs = configs
        self.places: dict[int, Place] = {}
        self.states: dict[int, tuple[int, StateForm | TailForm]] = {}
        self.has_windows = any(layer.is_sliding for layer in sample._layers)
        self.needs_padding = any(layer.needs_padding for layer in sample._layers)
        self.ids = itertools.count()  # for sequences
        specs: list[LayerSpec] = []
        for i, layer in enumerate(sample.layers):
            number = len(specs)
            if isinstance(layer, Layer):
                form = layer.form.configured(config_of(configs, i))
                stream = layer.streams.get(INDEX) if isinstance(layer, CompressedLayer) else None
                reader = number + 1 if layer.has_readers else None
                self.places[i] = Place(form, number, reader, stream.form if stream else None)
                specs.append(_spec_of(self.places[i], layer.sliding_window))
                specs += [reader_spec(number)] if layer.has_readers else []
                if isinstance(layer, CompressedLayer) and layer.compression_tails:
                    self.states[i] = len(specs), (tail := TailForm(layer))
                    specs.append(state_spec(tail.bytes))
            elif type(layer) is LinearAttentionLayer and (state := StateForm(layer)).bytes:
                self.states[i] = number, state
                specs.append(state_spec(state.bytes))
        self.cache = ModelCache(specs, budget)


def _spec_of(place: Place, window: int | None) -> LayerSpec:
    form, index = place.form, place.index
    spec = layer_spec(
        form.config,
        heads=form.heads,
        key_dim=form.key_dim,
        value_dim=form.value_dim,
        window=window,
        slack=SLACK if window else 0,
    )
    if index is None:
        return spec
    return spec.with_index(index.configured(form.config), key_dim=index.dim, pool=index.pool)


@contextlib.contextmanager
def refusing_randomness() -> Iterator[None]:
    """It leaves torch's generator as it was."""
    state = torch.get_rng_state()
    try:
        yield
    finally:
        if not torch.equal(state, torch.get_rng_state()):
            torch.set_rng_state(state)
            raise Unshareable("the model draws random numbers in training mode; call eval()")


@torch.no_grad()
def try_out(model: PreTrainedModel, zeros: Iterable[str]) -> Cache:
    """Returns a cache that has run, or raises Unshareable if the model cannot go on from a prefix.

    `zeros` names the token types that the model is given.
    """
    whole, parts = (
        Cache(config=model.config)._take_over(model, CacheConfig(), False, Trade())
        for _ in range(2)
    )
    for layer in whole.layers:
        if type(layer) not in (Layer, CompressedLayer, LinearAttentionLayer, DummyLayer):
            raise Unshareable(f"a ModelCache cannot hold a {type(layer).__name__}")
    for layer in whole._layers:
        layer.is_on_trial = True
    takes_positions = "position_ids" in inspect.signature(model.forward).parameters

    def run(cache: Cache, first: int, end: int) -> torch.Tensor:
        positions = torch.arange(first, end, device="cpu")[None]
        others: dict[str, Any] = {name: torch.zeros_like(positions) for name in zeros}
        others |= {"position_ids": positions} if takes_positions else {}
        outputs = model.forward(
            input_ids=positions + 3, cache=cache, use_cache=True, return_dict=True, **others
        )
        logits: torch.Tensor = outputs.logits
        return logits

    right, half = run(whole, 0, TRIAL), TRIAL // 2
    _check_streams(whole)
    before = Snapshot(model)
    first = run(parts, 0, half)
    altered = list(_with_other_states(parts))
    second = run(parts, half, TRIAL)
    is_used = whole.get_seq_length() == TRIAL and all(x.length == TRIAL for x in whole._layers)
    if not is_used or not before.looks_like(Snapshot(model)):
        raise Unshareable("the model does not keep just its tokens in the cache")
    # In 16 bits, rounding can hide a lot. So what is known to go wrong has exact tests too.
    precision = max(torch.finfo(each).eps for each in (right.dtype, model.dtype))
    error = (torch.cat([first, second], 1).float() - right).norm()
    if (
        not error <= 2 * precision**0.5 * right.float().norm()
        or any(layer.has_looked_ahead for layer in whole._layers)
        or any(torch.equal(run(each, half, TRIAL), second) for each in altered)
    ):
        raise Unshareable("the model gives other logits if it takes a prompt in parts")
    return whole


def _check_streams(cache: Cache) -> None:
    for layer in cache._layers:
        if isinstance(layer, CompressedLayer) and layer.streams:
            if layer.streams.keys() != {INDEX} or layer.is_sliding:
                raise Unshareable("a ModelCache cannot hold a layer's compressed tokens")
            if not layer.is_initialized:
                raise Unshareable("a ModelCache cannot hold a layer that has only index keys")


def _with_other_states(cache: Cache) -> Iterator[Cache]:
    """A copy for each kind of recurrent state. Mamba ignores one unless a pass has one token."""
    for kind in ("conv_states", "recurrent_states"):
        if _states_of(cache, kind):
            other = copy.deepcopy(cache)
            for state in _states_of(other, kind):
                state.add_(1)
            yield other


def _states_of(cache: Cache, kind: str) -> list[torch.Tensor]:
    states = (each for layer in cache.layers for each in getattr(layer, kind, {}).values())
    return [each for each in states if each is not None]
