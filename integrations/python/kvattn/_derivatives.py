"""The derivatives of attention and of merging, in stock torch's arithmetic.

The kernels give the results and the softmax's weights. If the scores then change by d, each weight
is multiplied by exp(d), and all are normalized again. Here d is a tensor of zeros that has the
scores' derivatives, so autograd finds the results' derivatives of any order, in either mode. Which
keys a query sees stays the kernels' business: a hidden key's weight is 0, whatever d is.

The functions return such a change for each tensor that the call has written.
"""

import operator
from collections.abc import Callable, Iterable
from dataclasses import replace
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from . import _core
from ._arguments import Batch, PagedView, Request, View, Weights
from ._calls import Arguments, run_unwatched
from ._errors import ArgumentError

Changes = dict[Tensor, Tensor]
Evaluate = Callable[[str, Arguments], dict[Tensor, Tensor]]  # runs a call, without derivatives


def of_merge(arguments: Arguments) -> Changes:
    outputs, sums = (
        torch.stack([tensor.float() for tensor in each], -1)
        for each in zip(*arguments["parts"], strict=True)
    )
    shares = (sums.detach() - arguments["lse"][..., None]).exp().nan_to_num(0)
    shares, lse = _reweigh(shares, _change(sums))
    merged = (outputs * shares[..., None, :]).sum(-1)
    return {arguments["out"]: _change(merged), arguments["lse"]: lse}


def of_attention(arguments: Arguments, evaluate: Evaluate) -> Changes:
    queries, bias = arguments["queries"], arguments["bias"]
    if isinstance(arguments["cache"], PagedView):
        raise ArgumentError(
            "kvattn: an input requires gradients, which attention over a PagedView does not have; "
            "use torch.no_grad(), a cache or a View"
        )
    if queries.numel() == 0:
        return {arguments["out"]: queries.sum()}
    is_batch = queries.dim() == 4
    changes, outputs, sums, first = {}, [], [], 0
    for i, request in enumerate(_requests(arguments["batch"], queries)):
        end = first + (request.queries or 0)
        rows = queries[i].transpose(0, 1) if is_batch else queries[first:end]
        if bias is not None and is_batch:
            request = replace(request, bias=bias[i % bias.shape[0]].transpose(0, 1))
        elif bias is not None:
            request = replace(request, bias=bias if bias.shape[0] == 1 else bias[first:end])
        if (top := arguments.get("selection")) is not None:
            request = replace(request, selection=replace(top, entries=top.entries[first:end]))
        weights, output, lse = _attend(arguments, request, rows.float(), evaluate)
        outputs.append(output)
        sums.append(lse)
        if (wanted := request.weights) is not None:
            out: Any = wanted.out
            chosen = weights[:, _numbers(wanted.heads).long()]
            changes[out] = _change(_shifted(chosen, -wanted.first_key, out.shape[-1]))
        first = end
    for name, parts in (("out", outputs), ("lse", sums)):
        joined = torch.stack(parts).transpose(1, 2) if is_batch else torch.cat(parts)
        changes[arguments[name]] = _change(joined)
    return changes


def read_seen(cache: _core._Cache, sequence: int, seen: Tensor, out: list[Tensor]) -> None:
    """Reads the `seen` tokens to their positions in `out`. A window may have freed others."""
    positions = seen.nonzero().flatten()
    is_early = positions < getattr(cache, "keep_first", 0)
    for part in (positions[is_early], positions[~is_early]):
        if len(part) > 0:
            first, end = int(part[0]), int(part[-1]) + 1
            pair = tuple(tensor[first:end] for tensor in out)
            run_unwatched(
                "read", {"self": cache, "sequence": sequence, "first": first, "out": pair}
            )


def _attend(
    arguments: Arguments, request: Request, queries: Tensor, evaluate: Evaluate
) -> tuple[Tensor, Tensor, Tensor]:
    """One request's weights, outputs, and change of lse, all as [query][head]..."""
    source = arguments["cache"]
    count, heads, key_dim = queries.shape
    if isinstance(source, View):
        keys, values = _tokens_of_view(source, request.sequence)
    else:
        shape = source.length(request.sequence), source.heads
        keys, values = (queries.new_empty(*shape, dim) for dim in (key_dim, source.value_dim))
    length = keys.shape[0]

    weights = queries.new_empty(count, heads, length)
    if count * length > 0:
        again = {name: value for name, value in arguments.items() if name not in ("keys", "values")}
        again |= {
            "batch": replace(request, weights=Weights(weights, range(heads))),
            "queries": queries,
            "bias": None,
            "selection": None,
            "out": None,
            "lse": None,
            "accept_coded_past": "keys" in arguments or arguments["accept_coded_past"],
        }
        weights = evaluate("attend", again)[weights]
    seen = (weights != 0).flatten(0, 1).any(0)
    if not isinstance(source, View):
        where = {"cache": source, "sequence": request.sequence, "seen": seen}
        read = evaluate("_read_seen", where | {"out": (keys, values)})
        keys, values = read[keys], read[values]
    # Tokens that nobody sees may hold anything.
    keys, values = (each.float().where(seen[:, None, None], 0) for each in (keys, values))

    groups = keys.shape[1], heads // keys.shape[1]
    scale = key_dim**-0.5 if arguments["scale"] is None else arguments["scale"]
    scores = torch.einsum("qhgd,khd->qhgk", torch.unflatten(queries, 1, groups), keys)
    scores = scores.flatten(1, 2) * scale
    if isinstance(cap := arguments["softcap"], Tensor) or cap:
        scores = cap * torch.tanh(scores / cap)
    change = _change(scores)
    if isinstance(bias := request.bias, Tensor) and bias.is_floating_point():
        if bias.shape[-1] == 1:
            bias = bias.expand(-1, -1, length)
        change = change + _shifted(_change(bias.float()), request.bias_first_key, length)
    if (slopes := arguments["alibi_slopes"]) is not None:
        change = change - _change(_numbers(slopes))[:, None] * _distances(source, request, length)
    sinks = arguments["sinks"]
    weights, lse = _reweigh(weights, change, None if sinks is None else _change(_numbers(sinks)))
    outputs = torch.einsum("qhgk,khd->qhgd", torch.unflatten(weights, 1, groups), values)
    return weights, outputs.flatten(1, 2), lse


def _change(tensor: Tensor) -> Tensor:
    """Zeros that have the tensor's derivatives, where it is finite."""
    finite = tensor.where(tensor.isfinite(), 0)
    return finite - finite.detach()


def _reweigh(
    weights: Tensor, change: Tensor, sink_change: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """A softmax's weights once its scores have changed, and the change of its lse."""
    growth = (weights * change.expm1()).sum(-1)
    if sink_change is not None:
        growth = growth + (1 - weights.sum(-1)) * sink_change.expm1()
    lse = growth.log1p()
    return weights * (change - lse[..., None]).exp(), lse


def _requests(batch: object, queries: Tensor) -> list[Request]:
    """With their numbers of queries filled in. The call has checked them."""
    if isinstance(batch, Batch):
        return _requests_of_batch(batch)
    is_many = isinstance(batch, Iterable) and getattr(batch, "ndim", 1) > 0
    entries: Any = batch if is_many else [batch]
    requests = [each if isinstance(each, Request) else Request(each) for each in entries]
    counts = [operator.index(each.queries) for each in requests if each.queries is not None]
    share = (queries.shape[0] - sum(counts)) // max(len(requests) - len(counts), 1)
    if queries.dim() == 4:
        share = queries.shape[2]
    return [replace(each, queries=share) if each.queries is None else each for each in requests]


def _requests_of_batch(batch: Batch) -> list[Request]:
    counts = _numbers(batch.query_starts).diff().tolist()
    if batch.key_starts is None:
        return [Request(i, count) for i, count in enumerate(counts)]
    keys = pairwise(_numbers(batch.key_starts).tolist())
    return [
        Request(0, count, position=end - count, first_key=first, end_key=end)
        for count, (first, end) in zip(counts, keys, strict=True)
    ]


def _tokens_of_view(view: View, sequence: int) -> tuple[Tensor, Tensor]:
    """A sequence's keys and values, as [token][head][dim]. They may run past its length."""

    def tokens(store: Any) -> Tensor:  # noqa: ANN401
        pages: Tensor = store.transpose(1, 2) if store.dim() == 4 else store[None]
        if view.tables is None:
            return pages[sequence]
        tables: Any = view.tables
        return pages[_numbers(tables[sequence]).long().clamp(0, len(pages) - 1)].flatten(0, 1)

    keys = tokens(view.keys)
    return keys, keys[..., : view.value_dim] if view.values is None else tokens(view.values)


def _distances(source: _core._Cache | View, request: Request, keys: int) -> Tensor:
    """For ALiBi, as [query][1][key]. The nodes of a tree stand at their depths."""
    count = request.queries or 0
    position: Any = request.position
    if position is None:
        lengths = getattr(source, "lengths", None)
        position = (keys if lengths is None else lengths[request.sequence]) - count
    depths = list(range(count))
    parents: Any = () if request.parents is None else request.parents
    for node, parent in enumerate(map(operator.index, parents)):
        depths[node] = 0 if parent < 0 else depths[parent] + 1
    of_queries = torch.tensor(depths, dtype=torch.long, device="cpu")
    of_keys = torch.arange(keys, device="cpu") - position
    if count > 0:
        is_node = (of_keys >= 0) & (of_keys < count)
        of_keys = of_queries[of_keys.clamp(0, count - 1)].where(is_node, of_keys)
    return torch.abs(of_queries[:, None, None] - of_keys)


def _shifted(tensor: Tensor, by: int, length: int) -> Tensor:
    """Moves the last axis along, and gives it that length. What is new is 0."""
    kept = tensor[..., max(-by, 0) : max(length - by, 0)]
    before = min(max(by, 0), length)
    return pad(kept, (before, length - before - kept.shape[-1]))


def _numbers(numbers: Any) -> Tensor:  # noqa: ANN401
    if isinstance(numbers, Tensor):
        return numbers
    return torch.stack([torch.as_tensor(each, device="cpu") for each in numbers])
