"""Makes kvattn a model's own attention and cache, with prefixes that last between calls."""

import contextlib
import functools
import operator
from collections.abc import Iterator
from contextvars import ContextVar
from typing import Any
from weakref import WeakKeyDictionary

import torch
from transformers import (
    DynamicCache,
    EncoderDecoderCache,
    GenerationConfig,
    GenerationMixin,
    PreTrainedConfig,
    PreTrainedModel,
)

from .. import ArgumentError, CacheConfig
from ._cache import Cache
from ._loan import Loan
from ._make import Config, make_cache, parse_configs, parse_share
from ._prefixes import Prefixes, Usage
from ._rows import PRECISIONS
from ._snapshot import Snapshot
from ._store import Unshareable
from ._trade import NAMES, Arithmetic, parse_arithmetic

Attentions = list[tuple[PreTrainedConfig, str | None]]

# Each enabled model's prefixes, and the attention that it had before.
_enabled: WeakKeyDictionary[PreTrainedModel, tuple[Prefixes, Attentions]] = WeakKeyDictionary()
# Those of the innermost `generate` of this thread. None if no loan is possible.
_loans: ContextVar[list[Loan] | None] = ContextVar("loans", default=None)


def enable(
    model: torch.nn.Module,
    config: Config = None,
    *,
    bytes: int = 2 << 30,
    sample_below: float = 0.0,
    arithmetic: Arithmetic = "fast",
) -> None:
    """Makes `generate`, and so a pipeline, use kvattn's attention and cache without `cache=`.

    A call then computes only what follows the longest prefix that an earlier call has left.
    Prefixes take at most so many `bytes`, and only as they are written. `config` and
    `sample_below` are as for `make_cache`. All of the model's attention has that `arithmetic`,
    "fast" or "relaxed". Enabling a model again forgets its prefixes.

    A text that does not fit the budget goes on in memory of its own. The cache that
    `return_dict_in_generate` returns is such a copy, and is yours. With `bytes=0`, nothing is
    reused, and the weights are not hashed. A copy or a pickle of the model has kvattn's attention,
    but is not enabled.

    `enable` tries the model on four tokens, whole and in halves, and so does the first call after
    each change to the model. To reuse prefixes, it must be causal, keep all its state in the cache,
    and go on from a prefix correctly.

    A forward hook that only looks sees just the tokens that are computed, and adding or removing
    one starts anew. A hook that changes a value stops reuse while it is there, and the pass in
    which that is noticed may run twice. Call `enable` again after these changes, which it misses:

    - a patched global, a class's patched `_private` member, or state outside Python's objects;
    - a hook that has only looked, and then acts on just the tokens that are reused;
    - during `generate`, a write through `.data`, or a change that is undone before it returns.
    """
    own = _generator_in(model)
    if not hasattr(bytes, "__index__") or isinstance(bytes, bool) or bytes < 0:
        raise ArgumentError(f"kvattn: bytes is {bytes!r}; it must be an integer, 0 or more")
    configs, name = parse_configs(config), NAMES[parse_arithmetic(arithmetic)]
    cache, before = make_cache(own, configs), list(_attentions_of(own))
    prefixes = Prefixes(configs, operator.index(bytes), len(cache), parse_share(sample_below))
    try:
        own.set_attn_implementation(name)
        if isinstance(cache, Cache) and _is_served(own):
            with contextlib.suppress(Unshareable):  # each call will say so
                prefixes.store_for(own, Snapshot(own), cache, ())
    except BaseException:
        _restore(before)
        raise
    _enabled[own] = prefixes, _enabled[own][1] if own in _enabled else before


def disable(model: torch.nn.Module) -> None:
    """Undoes `enable`, if the model is enabled, and frees its prefixes."""
    if (entry := _enabled.pop(_generator_in(model), None)) is not None:
        _restore(entry[1])


def usage(model: torch.nn.Module) -> Usage:
    """What an enabled model's last call reused, and the memory of its prefixes."""
    if (entry := _enabled.get(_generator_in(model))) is None:
        raise ArgumentError("kvattn: the model is not enabled; call enable(model) first")
    return entry[0].usage()


def has_own_formats(model: PreTrainedModel) -> bool:
    """Whether it is enabled with any setting for its cache."""
    entry = _enabled.get(model)
    return entry is not None and (entry[0].configs != CacheConfig() or entry[0].sample_below > 0)


def _generator_in(model: object) -> PreTrainedModel:
    """The model itself, or the one within a wrapper such as PEFT's."""
    for module in model.modules() if isinstance(model, torch.nn.Module) else ():
        if isinstance(module, PreTrainedModel) and isinstance(module, GenerationMixin):
            return module
    raise ArgumentError(
        f"kvattn: model is a {type(model).__name__}; it must be a model that can generate"
    )


def _is_served(model: PreTrainedModel) -> bool:
    return model.device.type == "cpu" and model.dtype in PRECISIONS


def _attentions_of(model: PreTrainedModel) -> Iterator[tuple[PreTrainedConfig, str | None]]:
    configs = [each.config for each in model.modules() if isinstance(each, PreTrainedModel)]
    for config in configs:
        yield config, config._attn_implementation
        configs += filter(None, (getattr(config, name, None) for name in config.sub_configs))


def _restore(attentions: Attentions) -> None:
    for config, attention in attentions:
        config._attn_implementation_internal = attention


def follow_generate() -> None:
    """Wraps `generate`, and the method by which that makes its own cache."""
    generate: Any = GenerationMixin.generate
    prepare: Any = GenerationMixin._prepare_cache_for_generation

    @functools.wraps(generate)
    def generate_and_end_loans(model: PreTrainedModel, *args: object, **kwargs: object) -> object:
        loans: list[Loan] = []
        token, result = _loans.set(None if kwargs.get("custom_generate") else loans), None
        try:
            return (result := generate(model, *args, **kwargs))
        finally:
            _loans.reset(token)
            for loan in loans:
                loan.end(keeps_tokens=getattr(result, "cache", None) is loan.cache)

    @functools.wraps(prepare)
    def prepare_cache(
        model: PreTrainedModel,
        generation_config: GenerationConfig,
        model_kwargs: dict[str, Any],
        *args: object,
        **kwargs: object,
    ) -> object:
        is_given = model_kwargs.get("cache") is not None
        result = prepare(model, generation_config, model_kwargs, *args, **kwargs)
        if (entry := _enabled.get(model)) is not None:
            obstacle = "it was given a cache" if is_given else None
            obstacle = obstacle or _replace_cache(model, entry[0], generation_config, model_kwargs)
            entry[0].last_call = 0, obstacle
        return result

    GenerationMixin.generate = generate_and_end_loans  # type: ignore[method-assign]
    GenerationMixin._prepare_cache_for_generation = prepare_cache  # type: ignore[method-assign, assignment]


def _replace_cache(
    model: PreTrainedModel, prefixes: Prefixes, settings: GenerationConfig, named: dict[str, Any]
) -> str | None:
    """Puts ours in the place of stock's default. Returns why it can reuse nothing, if so."""
    stock = named.get("cache")
    stock = stock.self_attention_cache if isinstance(stock, EncoderDecoderCache) else stock
    if type(stock) is not DynamicCache or stock.offloading:
        return "the call asks for another kind of cache, or for none"
    if not _is_served(model):
        return f"the model is {model.dtype} on {model.device}"
    if settings.is_assistant and len(stock) != prefixes.layers:
        return "the model drafts with only its first layers"  # and must not displace its prefixes
    named["cache"] = cache = make_cache(model, prefixes.configs, sample_below=prefixes.sample_below)
    if settings.is_assistant:
        cache.activate_past_recording(recurrent_states_to_keep=settings.num_assistant_tokens)  # type: ignore[no-untyped-call]
    if not isinstance(cache, Cache):
        return "the keys depend on an encoder's input"
    if (loans := _loans.get()) is None:
        return "the call has a decoding loop of its own"
    loans.append(Loan(model, prefixes, cache, bool(settings.is_assistant)))
    return None
