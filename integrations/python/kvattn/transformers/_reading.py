"""Attention on arrays, and on the tokens of a cache, of which padding may be left out."""

from dataclasses import replace
from typing import Any

import torch

from .. import Batch, Request, View, attend
from ._lazy import CPU, plain
from ._padding import Flags, packed, runs_of
from ._rows import EXACT, New, Options
from ._stored import TokenRange
from ._visibility import Visibility
from ._warning import warn_of_fallback


def attend_to_arrays(
    key: torch.Tensor,
    value: torch.Tensor,
    visible: Visibility,
    query: torch.Tensor,
    out: torch.Tensor,
    options: Options,
) -> None:
    requests = visible.requests(len(query), query.shape[2], 0, key.shape[2])
    attend(View(key, value), requests, query, out=out, **options, **visible.options())


def attend_in_a_trace(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    mask: torch.Tensor | None,
    bias: torch.Tensor | None,
    options: Options,
) -> torch.Tensor:
    """Returns [batch][token][head][dim]. A list of requests would fix the size of the batch."""
    rows = query.shape[0] if key.shape[0] == 1 else key.shape[0]
    _, heads, queries, _ = query.shape

    def by_token(tensor: torch.Tensor) -> torch.Tensor:
        return plain(tensor).expand(rows, -1, queries, -1).transpose(1, 2).flatten(0, 1)

    if mask is not None and mask.dtype != torch.bool:
        # Attention skips only the keys that are hidden outright.
        mask = mask.masked_fill(mask == torch.finfo(mask.dtype).min, -torch.inf)
    if bias is not None:
        mask = Visibility(bias=mask).add_bias(bias).bias
    out = attend(
        View(plain(key).expand(rows, -1, -1, -1), plain(value).expand(rows, -1, -1, -1)),
        Batch(torch.arange(rows + 1, device=CPU) * queries),
        by_token(query),
        causal=False,
        bias=None if mask is None else by_token(mask),
        **options,
    )
    return out.view(rows, queries, heads, -1).to(value.dtype)


def attend_to_cache(
    tokens: TokenRange,
    visible: Visibility,
    query: torch.Tensor,
    out: torch.Tensor,
    options: Options,
    lse: torch.Tensor | None = None,
) -> None:
    """Also appends the tokens that the layer has deferred.

    It fills `lse`, as [batch][head][query], but for the queries of padding that is not stored.
    """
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

    options["return_lse"], results = lse is not None, []

    def step(new: New) -> None:
        results.append(layer.held.append_and_attend(requests, new, query, options))

    layer.append_deferred(padding, step if is_step else None)
    if not is_step and requests:
        if layer.needs_chunks and queries > EXACT and not (layer.is_cross or layer.held.is_lent):
            _warn_of_shared_keys()
        results.append(layer.held.attend(requests, query, options))
    if is_stored is not None:
        _put(whole, is_stored, out)
    if lse is not None and results:
        pair: Any = results[0]
        _put(lse, is_stored, pair[1])


def _put(whole: torch.Tensor, is_stored: Flags | None, part: torch.Tensor) -> None:
    """The reverse of `packed`."""
    if is_stored is None:
        whole.copy_(part)
    else:
        whole.transpose(1, 2)[torch.from_numpy(is_stored)] = part


def _only(request: Request, chosen: Flags) -> Request:
    """The request for some of its queries."""
    bias, selection = request.bias, request.selection
    if isinstance(bias, torch.Tensor) and len(bias) > 1:
        bias = bias[torch.from_numpy(chosen)]
    if selection is not None:
        entries = torch.as_tensor(selection.entries)[torch.from_numpy(chosen)]
        selection = replace(selection, entries=entries)
    return replace(request, queries=int(chosen.sum()), bias=bias, selection=selection)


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
            attend_to_arrays(*copy, part, query[at], out[at], options)


def _warn_of_shared_keys() -> None:
    warn_of_fallback(
        "layers that share another's keys take a prompt all at once, which is less accurate in "
        f"this format; give the model {EXACT // 4} tokens at a time"
    )
