"""The attention function that transformers calls for each layer."""

from typing import Any

import torch

from .. import PagedCache, Request, View, attend
from ._fallback import obstacle, stock_attention
from ._layer import Stored, Tokens
from ._lazy import LazyTensor
from ._masks import Visibility, implied_mask, visibility_of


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
    scale, softcap = others.pop("scaling", None), others.pop("softcap", None)
    sinks, position_bias = others.pop("s_aux", None), others.pop("position_bias", None)
    dropout = others.pop("dropout", 0.0)
    # As in stock attention, a mask overrules these two.
    is_causal, window = others.pop("is_causal", None), others.pop("sliding_window", None)
    queries, keys = query.shape[-2], key.shape[-2]
    tokens = _stored_tokens(key, value)
    held = None if tokens is None else tokens.layer.sliding_window
    if attention_mask is None:
        attention_mask = implied_mask(module, is_causal, window, query, key)

    tensors = {
        "queries": query,
        "keys": key,
        "values": value,
        "mask": attention_mask,
        "position bias": position_bias,
        "sinks": sinks,
    }
    if cause := obstacle(tensors, dropout, others):
        if tokens is not None:
            tokens.are_for_attention = False  # one warning is enough
        return stock_attention(cause, module, query, key, value, attention_mask, arguments)

    visible = (
        Visibility()
        if attention_mask is None
        else visibility_of(attention_mask, queries, keys, held)
    )
    if position_bias is not None:
        visible = visible.add_bias(position_bias)
    rows = max(query.shape[0], key.shape[0])
    outputs = query.new_empty(rows, queries, query.shape[1], value.shape[3], dtype=value.dtype)
    options = {
        "scale": scale,
        "softcap": softcap,
        "sinks": None if sinks is None else _plain(sinks),
    }
    query, out = _plain(query, rows), outputs.transpose(1, 2)

    if tokens is None:
        _attend(View(_plain(key, rows), _plain(value, rows)), query, out, visible, 0, keys, options)
    elif not visible.causal or visible.position != keys - queries:
        _attend(tokens.layer.pages, query, out, visible, tokens.first, keys, options)
    else:
        for pages, first, end in tokens.layer.append_in_chunks(queries):
            if end - first == queries:
                _attend(pages, query, out, visible, tokens.first, keys, options)
            else:
                part = visible.of_queries(first, end)
                _attend(
                    pages,
                    query[:, :, first:end],
                    out[:, :, first:end],
                    part,
                    tokens.first,
                    keys,
                    options,
                )
    return outputs, None


def _stored_tokens(key: torch.Tensor, value: torch.Tensor) -> Tokens | None:
    """The tokens of a cache, if these are its keys and values."""
    if not (isinstance(key, Stored) and isinstance(value, Stored)) or (key.side, value.side) != (
        0,
        1,
    ):
        return None
    ours, theirs = key.tokens, value.tokens
    if (ours.layer, ours.first, ours.end) != (theirs.layer, theirs.first, theirs.end):
        return None
    ours.check_current()
    return ours


def _plain(tensor: torch.Tensor, rows: int | None = None) -> torch.Tensor:
    """With memory, without gradients, and with so many `rows` in the batch."""
    if isinstance(tensor, LazyTensor):
        tensor = tensor.computed()
    if tensor.requires_grad:
        tensor = tensor.detach()
    return tensor if rows in (None, tensor.shape[0]) else tensor.expand(rows or 0, -1, -1, -1)


def _attend(
    source: PagedCache | View,
    queries: torch.Tensor,
    out: torch.Tensor,
    visible: Visibility,
    first: int,
    keys: int,
    options: dict[str, Any],
) -> None:
    """Over so many `keys` of the source, from position `first` on."""
    rows, _, count, _ = queries.shape
    # Without a rule, the queries stand before all keys, where a cache's own window hides none.
    has_rule = visible.causal or visible.window is not None
    position = first + visible.position if has_rule else -count
    spans = visible.spans or [(0, keys)]
    requests = [
        Request(
            row,
            position=position,
            first_key=first + low,
            end_key=first + high,
            bias_first_key=first,
        )
        for row, (low, high) in enumerate(spans if len(spans) > 1 else spans * rows)
    ]
    attend(
        source,
        requests,
        queries,
        out=out,
        causal=visible.causal,
        window=visible.window,
        lookahead=visible.lookahead,
        bias=None if visible.bias is None else _plain(visible.bias),
        **options,
    )
