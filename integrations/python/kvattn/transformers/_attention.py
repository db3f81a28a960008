"""The attention function that transformers calls for each layer."""

from dataclasses import replace
from typing import Any

import torch
from transformers import AttentionInterface, AttentionMaskInterface

from .. import Request, View, attend
from ._fallback import obstacle, stock_attention
from ._lazy import CPU, plain
from ._masks import Mask, additive, make_mask, visibility_of
from ._padding import Flags, packed, runs_of
from ._rows import EXACT, Pair
from ._stored import TokenRange, stored_tokens
from ._tracing import is_traced
from ._visibility import Visibility
from ._warning import warn_of_fallback

Options = dict[str, Any]  # of `attend`


def register() -> None:
    """Makes `attn_implementation="kvattn"` known to transformers."""
    AttentionInterface.register("kvattn", attention)
    AttentionMaskInterface.register("kvattn", make_mask)


@torch.compiler.disable  # type: ignore[untyped-decorator]
def attention(
    module: torch.nn.Module,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: torch.Tensor | None = None,
    **arguments: object,
) -> tuple[torch.Tensor, torch.Tensor | None]:
    """Takes [batch][head][token][dim], and returns [batch][token][head][dim]."""
    others: dict[str, Any] = dict(arguments)
    options = {"scale": others.pop("scaling", None), "softcap": others.pop("softcap", None)}
    sinks, position_bias = others.pop("s_aux", None), others.pop("position_bias", None)
    mask, tokens = attention_mask, stored_tokens(key, value)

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

    if in_a_trace:
        return _attend_in_a_trace(query, key, value, mask, position_bias, sinks, options), None

    rows, heads, queries, _ = query.shape
    stored_rows, _, keys, value_dim = value.shape
    rows = max(rows, stored_rows)
    visible = _visibility(mask, queries, keys, tokens)
    if tokens is not None and tokens.layer.is_on_trial:
        tokens.layer.has_looked_ahead |= visible.looks_ahead(queries, keys)
    elif tokens is not None and tokens.layer.held.is_lent and not visible.causal:
        # A ModelCache offers only the tokens of causal requests. Its window then applies too.
        if getattr(mask, "rules", None) is None and not visible.looks_ahead(queries, keys):
            visible = replace(visible, causal=True, position=keys - queries)
    if position_bias is not None:
        visible = visible.add_bias(plain(position_bias))
    options["sinks"] = None if sinks is None else plain(sinks)
    outputs = torch.empty(rows, queries, heads, value_dim, dtype=value.dtype, device=CPU)
    query, out = plain(query, rows), outputs.transpose(1, 2)
    if tokens is None:
        _attend_to_arrays(plain(key, rows), plain(value, rows), visible, query, out, options)
    else:
        _attend_to_cache(tokens, visible, query, out, options)
    return outputs, None


def _attend_in_a_trace(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    mask: torch.Tensor | None,
    bias: torch.Tensor | None,
    sinks: torch.Tensor | None,
    options: Options,
) -> torch.Tensor:
    """A list of requests would fix the size of the batch, so its rows become heads of one."""
    rows, heads, queries, _ = query.shape

    def folded(tensor: torch.Tensor, heads: int = -1) -> torch.Tensor:
        return plain(tensor).expand(rows, heads, -1, -1).flatten(0, 1).unsqueeze(0)

    if mask is not None:
        mask = additive(mask, query.dtype)
        bias = mask if bias is None else bias + mask
    out = attend(
        View(folded(key), folded(value)),
        0,
        folded(query),
        causal=False,
        bias=None if bias is None else folded(bias, heads),
        sinks=None if sinks is None else sinks.repeat(rows),
        **options,
    )
    return out.view(rows, heads, queries, -1).transpose(1, 2).contiguous()


def _visibility(
    mask: torch.Tensor | None, queries: int, keys: int, tokens: TokenRange | None
) -> Visibility:
    window, skips_padding = None, False
    if tokens is not None:
        window, skips_padding = tokens.layer.sliding_window, tokens.layer.defers
    if visible := visibility_of(mask, queries, keys, window, skips_padding):
        return visible
    assert mask is not None
    if tokens is not None and tokens.deferred == queries:
        return Visibility.read_from(plain(mask), queries, keys)
    return Visibility(bias=plain(mask))


def _attend_to_arrays(
    key: torch.Tensor,
    value: torch.Tensor,
    visible: Visibility,
    query: torch.Tensor,
    out: torch.Tensor,
    options: Options,
) -> None:
    requests = visible.requests(len(query), query.shape[2], 0, key.shape[2])
    attend(View(key, value), requests, query, out=out, **options, **visible.options())


def _attend_to_cache(
    tokens: TokenRange,
    visible: Visibility,
    query: torch.Tensor,
    out: torch.Tensor,
    options: Options,
) -> None:
    """Also appends the tokens that the layer has deferred."""
    layer, (rows, _, queries, _) = tokens.layer, query.shape
    keys, new = tokens.end - tokens.first, tokens.deferred
    # In a step, the queries are the new tokens. Others read an encoder's keys, or another layer's.
    is_step = new == queries and (not visible.causal or visible.position == keys - queries)
    if is_step or (new and visible.shown is not None):
        padding = layer.held.padding_after(visible.shown, tokens.first, tokens.end - new)
    else:
        layer.append_deferred()
        padding = layer.held.padding
    layer.has_readers |= layer.is_on_trial and not is_step

    requests = visible.requests(rows, queries, tokens.first, keys, padding)
    first_query = tokens.end - queries if is_step else tokens.first + visible.position
    is_stored = None
    if (is_step or visible.causal) and padding.end > max(first_query, 0):
        is_stored = padding.is_stored(first_query, first_query + queries)
        _attend_for_padding(tokens, visible, ~is_stored, query, out, options)
        requests = [_only(each, is_stored[each.sequence]) for each in requests]
        requests = [each for each in requests if each.queries]
        query, whole = packed(query, is_stored), out
        out = whole.new_empty(*query.shape[:2], whole.shape[3])
    options = options | visible.options(has_bias=not padding.end) | {"out": out}

    def step(new: Pair) -> None:
        layer.held.append_and_attend(requests, new, query, options)

    layer.append_deferred(padding, step if is_step else None)
    if not is_step and requests:
        if layer.needs_chunks and queries > EXACT and not (layer.is_cross or layer.held.is_lent):
            _warn_of_shared_keys()
        layer.held.attend(requests, query, options)
    if is_stored is not None:
        whole.transpose(1, 2)[torch.from_numpy(is_stored)] = out


def _only(request: Request, chosen: Flags) -> Request:
    """The request for some of its queries."""
    bias = request.bias
    if isinstance(bias, torch.Tensor) and len(bias) > 1:
        bias = bias[torch.from_numpy(chosen)]
    return replace(request, queries=int(chosen.sum()), bias=bias)


def _attend_for_padding(
    tokens: TokenRange,
    visible: Visibility,
    is_padding: Flags,
    query: torch.Tensor,
    out: torch.Tensor,
    options: Options,
) -> None:
    """These queries have no place in the cache, so they read a copy of their row."""
    for row in is_padding.any(1).nonzero()[0].tolist():
        copy = None
        for first, end in runs_of(is_padding[row]):
            part = visible.part(row, first, end)
            at = (slice(row, row + 1), slice(None), slice(first, end))
            if part.causal and part.key_ranges and visible.position + end <= part.key_ranges[0][0]:
                out[at] = 0  # they see no key
                continue
            copy = copy or tokens.layer.read(range(row, row + 1), tokens.first, tokens.end)
            _attend_to_arrays(*copy, part, query[at], out[at], options)


def _warn_of_shared_keys() -> None:
    warn_of_fallback(
        "layers that share another's keys take a prompt all at once, which is less accurate in "
        f"this format; give the model {EXACT // 4} tokens at a time"
    )
