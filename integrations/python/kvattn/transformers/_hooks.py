"""Wrappers around a model's methods, since transformers tells a cache nothing but keys and values.

They are put on classes, so that they make no reference cycle and serve copies of a model too. A
call without one of our caches passes straight through.
"""

import functools
import inspect
from collections.abc import Callable, Iterable
from typing import Any

import torch
from transformers import Cache as StockCache
from transformers import EncoderDecoderCache, GenerationMixin, PreTrainedModel

from .. import ArgumentError
from ._cache import Cache
from ._history import History
from ._steps import Step, inputs_of
from ._tracing import OUTSIDE, refuse_tracing
from ._trade import is_relaxed

Method = Callable[..., Any]
Arguments = dict[str, Any]
# It gets the method, our cache, the argument that has it, and then the call's own arguments.
Hook = Callable[[Method, Cache, Any, tuple[Any, ...], Arguments], object]


def follow_generate() -> None:
    """Done on import, as a program may keep `model.generate` from before it makes a cache."""
    _wrap(GenerationMixin, "generate", _generate)


def follow(model: torch.nn.Module) -> None:
    """Wraps the classes of a model, and of the models within it."""
    for kind in {type(each) for each in model.modules() if isinstance(each, PreTrainedModel)}:
        _wrap(kind, "forward", _forward)
        if issubclass(kind, GenerationMixin):
            _wrap(kind, "prepare_inputs_for_generation", _prepare_inputs)


def _wrap(kind: type, name: str, hook: Hook) -> None:
    method = getattr(kind, name)
    if getattr(method, "_kvattn_hook", None) is hook:
        return

    @functools.wraps(method)
    def wrapper(*args: object, **kwargs: object) -> object:
        for outer in (*args, *kwargs.values()):
            cache = outer.self_attention_cache if isinstance(outer, EncoderDecoderCache) else outer
            if isinstance(cache, Cache) and cache._config is not None:
                return hook(method, cache, outer, args, kwargs)
        return method(*args, **kwargs)

    wrapper._kvattn_hook = hook  # type: ignore[attr-defined]
    setattr(kind, name, wrapper)


def _named(method: Method, args: Iterable[object], kwargs: Arguments) -> Arguments:
    return dict(zip(_parameters(method), args, strict=False)) | kwargs


@functools.cache
def _parameters(method: Method) -> list[str]:
    return list(inspect.signature(method).parameters)


@torch.compiler.disable(reason=OUTSIDE)  # type: ignore[no-untyped-call, untyped-decorator]
def _begin(
    method: Method, cache: Cache, outer: object, args: tuple[Any, ...], kwargs: Arguments
) -> Step:
    refuse_tracing()
    named = _named(method, args, kwargs)
    cache._has_relaxed_tokens |= cache._is_relaxed() or is_relaxed(args[0].config)
    return Step(cache, outer, inputs_of(None, named), named.get("attention_mask"))


def _forward(
    method: Method, cache: Cache, outer: object, args: tuple[Any, ...], kwargs: Arguments
) -> object:
    if cache._is_in_step:
        return method(*args, **kwargs)
    loan = cache._loan
    if loan is not None and len(args) == 1 and args[0] is loan.model:
        return loan.forward(lambda own, named: _pass(method, own, own, args, named), kwargs)
    cache._end_loan()
    return _pass(method, cache, outer, args, kwargs)


def _pass(
    method: Method, cache: Cache, outer: object, args: tuple[Any, ...], kwargs: Arguments
) -> object:
    step = _begin(method, cache, outer, args, kwargs)
    try:
        result = method(*args, **kwargs)
        step.commit()
    except BaseException:
        step.undo()
        raise
    return result


def _generate(
    method: Method, cache: Cache, outer: StockCache, args: tuple[Any, ...], kwargs: Arguments
) -> object:
    """Empties a cache that does not hold the start of the prompt."""
    model, named = args[0], _named(method, args, kwargs)
    if not _setting("use_cache", model, named, True):
        kwargs = kwargs | {"use_cache": True}  # or each step would add all the tokens again
    inputs, mask = inputs_of(named.get("inputs"), named), named.get("attention_mask")
    if outer is not cache:
        # Its keys belong to the last input. Speech models come here for each piece of long audio.
        outer.reset()  # type: ignore[no-untyped-call]
    elif inputs is None:
        cache._start_over()
    elif mask is not None and mask.shape[-1] != inputs.shape[1]:
        # The inputs are only those that follow the cache's.
        if mask.shape[-1] < cache.get_seq_length() + inputs.shape[1]:
            raise ArgumentError(
                f"kvattn: attention_mask has {mask.shape[-1]} positions; it must be as long as the "
                f"{inputs.shape[1]} inputs, or also cover the cache's {cache.get_seq_length()}"
            )
    elif _goes_on(cache, model, inputs, named):
        cache._prompt_length = inputs.shape[1]
    else:
        cache._start_over()
    try:
        return method(*args, **kwargs)
    finally:
        cache._prompt_length = None


def _setting(name: str, model: PreTrainedModel, named: Arguments, default: int | None) -> Any:  # noqa: ANN401
    configs = (named.get("generation_config"), model.generation_config)
    values = (named.get(name), *(getattr(config, name, None) for config in configs))
    return next((value for value in values if value is not None), default)


def _mask_of(model: PreTrainedModel, inputs: torch.Tensor, named: Arguments) -> object:
    """The given mask, or else the one that `generate` infers from the padding token."""
    mask = named.get("attention_mask")
    pad, ends = (_setting(each, model, named, None) for each in ("pad_token_id", "eos_token_id"))
    if mask is not None or pad is None or inputs.dim() != 2:
        return mask
    return None if ends is not None and (torch.as_tensor(ends) == pad).any() else inputs != pad


def _goes_on(cache: Cache, model: PreTrainedModel, inputs: torch.Tensor, named: Arguments) -> bool:
    """Whether the cache holds the start of the prompt, in a form that serves this batch."""
    known = cache._known()
    copies = max(_setting(each, model, named, 1) for each in ("num_beams", "num_return_sequences"))
    rows = copies * len(inputs)
    if known.length == 0 or not cache._is_usable():
        return False
    if cache._blank_stock and rows != known.rows:  # stock's layers do not repeat their rows
        return False
    prompt = History.of(inputs, _mask_of(model, inputs, named)).fitted(rows, inputs.shape[1])
    with torch.no_grad():
        return known.is_continued_by(prompt, lambda ids: model.get_input_embeddings()(ids))


def _prepare_inputs(
    method: Method, cache: Cache, outer: object, args: tuple[Any, ...], kwargs: Arguments
) -> object:
    named = _named(method, args, kwargs)
    if cache._prompt_length and named.get("is_first_iteration"):
        # Assisted decoding would run the whole prompt, on top of what the cache has of it.
        inputs = inputs_of(None, named)
        if inputs is not None and inputs.shape[1] >= cache._prompt_length:
            kwargs = kwargs | {"next_sequence_length": inputs.shape[1] - cache.get_seq_length()}
    prepared = method(*args, **kwargs)
    if outer is cache and not any(isinstance(each, StockCache) for each in prepared.values()):
        # The model wants to compute all keys again, as Phi-3 does when its rotary scaling changes.
        cache.reset()
        prepared["cache"] = cache
    return prepared
