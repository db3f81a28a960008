"""The attention function that transformers calls for each layer."""

import functools
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from transformers import AttentionInterface, AttentionMaskInterface

from ._fallback import obstacle, stock_attention
from ._joined import Joined
from ._latent import Absorption
from ._lazy import CPU, LazyTensor, plain
from ._mapped import Mapped, only_chosen
from ._masks import LongerMask, Mask, make_mask, visibility_of
from ._packed_masks import packing_of, take_starts
from ._reading import attend_in_a_trace, attend_to_arrays, attend_to_cache
from ._rows import Options
from ._sparse import Chosen, take_indices
from ._stored import TokenRange, stored_tokens
from ._tracing import OUTSIDE, is_traced
from ._trade import NAMES, Arithmetic
from ._visibility import Visibility

Result = tuple[torch.Tensor, torch.Tensor | None]  # the outputs, and the weights if asked for


def register() -> None:
    """Makes our names for `attn_implementation` known to transformers."""
    for arithmetic, name in NAMES.items():
        AttentionInterface.register(name, functools.partial(attention, arithmetic))
        AttentionMaskInterface.register(name, make_mask)


def attention(
    arithmetic: Arithmetic,
    module: torch.nn.Module,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: torch.Tensor | None = None,
    **arguments: object,
) -> Result:
    """Takes [batch][head][token][dim], and returns [batch][token][head][dim]."""
    if isinstance(attention_mask, Mask) and is_traced():
        attention_mask = attention_mask.in_a_trace()
    is_lazy = any(isinstance(each, LazyTensor) for each in (key, value, attention_mask))
    # The operator of a trace cannot see into a lazy tensor, so torch.compile leaves those out.
    run = _between_graphs if is_lazy or not is_traced() else _attention
    return run(arithmetic, module, query, key, value, attention_mask, arguments)


def _attention(
    arithmetic: Arithmetic,
    module: torch.nn.Module,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    mask: torch.Tensor | None,
    arguments: dict[str, Any],
) -> Result:
    others = dict(arguments)
    options = {"scale": others.pop("scaling", None), "softcap": others.pop("softcap", None)}
    options["arithmetic"] = arithmetic
    sinks, position_bias = others.pop("s_aux", None), others.pop("position_bias", None)
    mask = take_indices(module, query, key, mask, others)
    mask = take_starts(module, query, key, mask, others)
    tokens, absorption, joined = stored_tokens(key, value), None, None
    if tokens is None and (absorption := Absorption.of(query, key, value)):
        tokens = absorption.tokens
    elif tokens is None and isinstance(key, Joined) and position_bias is None:
        tokens, joined = key.tokens_for(value, mask), key
    if tokens is not None:
        options |= tokens.layer.trade.options()

    # What a cache or a mask of ours holds has been checked already.
    tensors = {"queries": query, "position bias": position_bias, "sinks": sinks}
    if tokens is None:
        tensors |= {"keys": key, "values": value}
    if not isinstance(mask, Mask) or mask.is_array:
        tensors["mask"] = mask
    in_a_trace = tokens is None and is_traced()  # a cache of ours has refused one
    if cause := obstacle(module, tensors, others, in_a_trace):
        if tokens is not None:
            tokens.warns_if_read = False  # one warning is enough
        return stock_attention(cause, module, query, key, value, mask, arguments)

    options["sinks"] = None if sinks is None else plain(sinks)
    if in_a_trace:
        return attend_in_a_trace(query, key, value, mask, position_bias, options), None
    if position_bias is None and (packing := packing_of(mask, query, key)):
        if tokens is not None:
            tokens.warns_if_read = False  # they are only the new ones
        return packing.attend(query, key, value, options), None
    outputs = _attend(query, key, value, mask, position_bias, options, tokens, absorption, joined)
    return outputs, None


_between_graphs: Callable[..., Result] = torch.compiler.disable(  # type: ignore[no-untyped-call]
    _attention, reason=OUTSIDE
)


def _attend(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    mask: torch.Tensor | None,
    position_bias: torch.Tensor | None,
    options: Options,
    tokens: TokenRange | None,
    absorption: Absorption | None,
    joined: Joined | None,
) -> torch.Tensor:
    """A request for each row. The last three say how the keys lie in a cache of ours, if at all."""
    if isinstance(key, Mapped) and isinstance(mask, Chosen) and position_bias is None:
        key, value, mask = only_chosen(key, value, mask)
    rows, heads, queries, _ = query.shape
    stored_rows, stored_heads, keys, value_dim = value.shape
    rows = max(rows, stored_rows)
    outputs = torch.empty(rows, queries, heads, value_dim, dtype=value.dtype, device=CPU)
    query, out = plain(query, rows), outputs.transpose(1, 2)
    if tokens is not None and joined is not None:
        assert isinstance(mask, LongerMask)
        visible = _visibility(mask.first, queries, tokens.end - tokens.first, tokens, heads)
        joined.attend(tokens, visible, mask.more, query, out, options)
        return outputs

    if absorption is not None and not absorption.pays(queries, _most_seen(mask, keys)):
        absorption.tokens.warns_if_read = False  # it is not in each step
        tokens = absorption = None
    rows_in_job = heads if absorption else heads // max(stored_heads, 1)
    visible = _visibility(mask, queries, keys, tokens, rows_in_job)
    if position_bias is not None:
        visible = visible.add_bias(plain(position_bias))
    if tokens is None:
        attend_to_arrays(plain(key, rows), plain(value, rows), visible, query, out, options)
    elif absorption is None:
        attend_to_cache(tokens, visible, query, out, options)
    else:
        absorption.attend(visible, query, out, options)
    return outputs


def _most_seen(mask: torch.Tensor | None, keys: int) -> int:
    return min(mask.choice.keys, keys) if isinstance(mask, Chosen) else keys


def _visibility(
    mask: torch.Tensor | None, queries: int, keys: int, tokens: TokenRange | None, rows_in_job: int
) -> Visibility:
    chosen = None
    if isinstance(mask, Chosen) and mask.result is None and mask.shape[2:] == (queries, keys):
        chosen, mask = mask, mask.under
    if chosen is not None and mask is None:
        visible = chosen.implied(tokens)
    else:
        visible = _rules_or_array(mask, queries, keys, tokens)
    if tokens is not None and tokens.layer.is_on_trial:
        tokens.layer.has_looked_ahead |= visible.looks_ahead(queries, keys)
        tokens.layer.needs_padding |= chosen is not None and mask is not None
    elif tokens is not None and tokens.layer.held.is_lent and not visible.causal:
        # A ModelCache offers only the tokens of causal requests. Its window then applies too.
        if getattr(mask, "rules", None) is None and not visible.looks_ahead(queries, keys):
            visible = replace(visible, causal=True, position=keys - queries)
    return visible if chosen is None else visible.among(chosen.choice, keys, rows_in_job)


def _rules_or_array(
    mask: torch.Tensor | None, queries: int, keys: int, tokens: TokenRange | None
) -> Visibility:
    window, skips_padding = None, False
    if tokens is not None:
        window, skips_padding = tokens.layer.sliding_window, tokens.layer.defers
    if visible := visibility_of(mask, queries, keys, window, skips_padding):
        return visible
    assert mask is not None
    if tokens is not None and tokens.deferred == queries and not isinstance(mask, Chosen):
        return Visibility.read_from(plain(mask), queries, keys)
    return Visibility(bias=plain(mask))
