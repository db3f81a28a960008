"""A call of torch's scaled_dot_product_attention as one of `attend`."""

import math
from collections.abc import Sequence
from typing import Literal, get_args

import numpy as np
import torch
from torch import Tensor

from .. import _core
from .._arguments import Request, View
from .._errors import ArgumentError

Arithmetic = Literal["exact", "fast", "relaxed"]
ARITHMETICS: tuple[Arithmetic, ...] = get_args(Arithmetic)

_TYPES = (torch.float32, torch.bfloat16, torch.float16)
# torch multiplies these on a matrix unit, against which kvattn's kernels are untimed.
_AMX_TYPES = [
    dtype
    for dtype, name in ((torch.bfloat16, "tile"), (torch.float16, "fp16"))
    if getattr(torch.cpu, f"_is_amx_{name}_supported", bool)()
]


def may_gain(query: Tensor, key: Tensor, has_mask: bool, is_causal: bool) -> bool:
    """Whether kvattn is the faster. The limits are from the sweep of bench/python/sdpa.py."""
    q, k = query.shape, key.shape
    if len(q) < 2 or len(k) < 2:
        return False
    queries, dim = q[-2], q[-1]
    keys = min(k[-2], queries) if is_causal else k[-2]
    heads = math.prod(q[:-2])
    products = heads * (queries + 8) * keys * dim  # reading a key costs as much as 8 queries do
    if keys < 32 or dim < 32 or products < 4e6:
        return False
    if heads * queries >= 32 * math.prod(k[:-2]):  # the queries that share each key
        return query.dtype not in _AMX_TYPES
    # Both wait for memory here, and a mask makes kvattn search the values for NaN.
    return not has_mask and dim >= 64 and products >= 3e7 and key.stride(-1) == 1


def attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    is_causal: bool,
    scale: float | None,
    enable_gqa: bool,
    arithmetic: Arithmetic,
) -> Tensor | None:
    """Returns None for a call that torch must take, if only to raise its error."""
    if not may_gain(query, key, mask is not None, is_causal):
        return None
    dtype = query.dtype
    if dtype not in _TYPES or key.dtype != dtype or value.dtype != dtype:
        return None
    shape = _output_shape(query.shape, key.shape, value.shape, enable_gqa)
    if shape is None or not torch._C._get_flash_sdp_enabled():  # as sdpa_kernel sets it
        return None
    if mask is not None and (is_causal or not _fits(mask, dtype, query, key, shape)):
        return None
    result = out = new_output(query, key, value, mask, enable_gqa, shape)
    if len(shape) != 4 or not query.shape[:-3] == key.shape[:-3] == value.shape[:-3] == shape[:1]:
        query, key, value, out = (_as_batch(each, shape) for each in (query, key, value, out))
    if mask is not None and not mask.dim() == len(shape) == 4:
        mask = _as_batch(mask, shape)
    items, heads, queries, _ = out.shape
    query = _with_heads(query, heads)
    key, value = _with_heads(key, value.shape[1]), _with_heads(value, key.shape[1])

    batch: Sequence[int | Request] = range(items)
    if is_causal and queries != key.shape[2]:  # torch aligns the first query with the first key
        batch = [Request(item, position=0) for item in range(items)]
    if arithmetic == "exact" and dtype != torch.bfloat16:
        arithmetic = "fast"  # which has the same products, and reads in place
    try:
        _core.attend(
            View(key, value),
            batch,
            query,
            out=out,
            scale=scale,
            causal=is_causal,
            bias=mask,
            arithmetic=arithmetic,
        )
    except ArgumentError:  # such as for an infinite scale, or a tensor that cannot be shared
        return None
    return result


def new_output(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    enable_gqa: bool,
    shape: Sequence[int],
) -> Tensor:
    """In torch's layout: the query's if its fused kernel would take the call, else contiguous."""
    if _is_fused(query, key, value, mask, enable_gqa):
        return torch.empty_like(query)
    return query.new_empty(shape)


def _is_fused(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, enable_gqa: bool
) -> bool:
    q, k = query.shape, key.shape
    return (
        len(q) == len(k) in (3, 4)
        and k == value.shape
        and q[:-3] == k[:-3]
        and (enable_gqa or k[-3] == q[-3] or k[-3] == 1)
        and query.stride(-1) == key.stride(-1) == value.stride(-1) == 1
        and (mask is None or (not mask.requires_grad and (mask.dim() != 3 or len(q) == 3)))
    )


def _output_shape(
    q: Sequence[int], k: Sequence[int], v: Sequence[int], enable_gqa: bool
) -> tuple[int, ...] | None:
    """None if the shapes do not fit together, or some tensor is empty."""
    if min(len(q), len(k), len(v)) < 2 + enable_gqa or q[-1] != k[-1] or k[-2] != v[-2]:
        return None
    if 0 in q or 0 in k or 0 in v:
        return None
    leading, of_keys, of_values = q[:-2], k[:-2], v[:-2]
    if not leading == of_keys == of_values:
        if enable_gqa:
            if q[-3] % k[-3] != 0 or q[-3] % v[-3] != 0:
                return None
            of_keys, of_values = (*k[:-3], 1), (*v[:-3], 1)
        try:
            leading = np.broadcast_shapes(leading, of_keys, of_values)
        except ValueError:
            return None
    return (*leading, q[-2], v[-1])


def _fits(
    mask: Tensor, dtype: torch.dtype, query: Tensor, key: Tensor, shape: Sequence[int]
) -> bool:
    """Whether a mask has a type that torch takes, and broadcasts to the scores of query and key."""
    if mask.dtype not in (torch.bool, torch.float32, dtype):
        return False
    sizes, q, k = mask.shape, query.shape, key.shape
    if not 2 <= len(sizes) <= max(len(q), len(k)):
        return False
    if sizes[-1] not in (1, k[-2]) or sizes[-2] not in (1, q[-2]):
        return False
    for axis in range(-len(sizes), -2):
        given = [each[axis] for each in (q, k) if len(each) >= -axis]
        if sizes[axis] != 1 and (sizes[axis] != shape[axis] or sizes[axis] not in given):
            return False
    return True


def _as_batch(tensor: Tensor, shape: Sequence[int]) -> Tensor:
    """Broadcasts the axes before the last three to those of `shape`, and makes them one."""
    last = (1, *tensor.shape)[-3:]
    return tensor.expand(*shape[:-3], *last).reshape(-1, *last)


def _with_heads(tensor: Tensor, heads: int) -> Tensor:
    return tensor.expand(-1, heads, -1, -1) if tensor.shape[1] == 1 < heads else tensor
