"""Masks for packed sequences, from a model's `cu_seq_lens_q` and `cu_seq_lens_k`."""

from typing import Any

import torch
from transformers import masking_utils as stock

from .. import ArgumentError
from ._masks import LongerMask, Mask, additive
from ._packing import Packing, starts_of
from ._tracing import is_traced
from ._visibility import Visibility


def mask_of(packing: Packing, dtype: torch.dtype) -> Mask:
    rows, queries, keys = packing.shape
    sizes = dict(batch_size=rows, q_length=queries, kv_length=keys, q_offset=0, kv_offset=0)
    return Mask.of(sizes | dict(mask_function=packing, attention_mask=None, local_size=None), dtype)


def packing_of(mask: torch.Tensor | None, query: torch.Tensor, key: torch.Tensor) -> Packing | None:
    """The packing, if that is all that the mask says."""
    if not isinstance(mask, Mask) or mask.is_array or mask.shown is not None:
        return None
    packing, shape = mask.arguments["mask_function"], (len(query), query.shape[2], key.shape[2])
    is_whole = isinstance(packing, Packing) and packing.shape == shape == (
        len(key),
        *mask.shape[2:],
    )
    return packing if is_whole else None


def take_starts(
    module: torch.nn.Module,
    query: torch.Tensor,
    key: torch.Tensor,
    mask: torch.Tensor | None,
    arguments: dict[str, Any],
) -> torch.Tensor | None:
    """Moves `cu_seq_lens_q` and `cu_seq_lens_k` from the arguments into the mask."""
    of_queries, of_keys = (arguments.pop(f"cu_seq_lens_{each}", None) for each in "qk")
    if of_queries is None or _is_for_other_media(module):
        return mask
    of_keys = of_queries if of_keys is None else of_keys
    known = packing_of(mask, query, key)
    if known is not None and known.query_starts is of_queries:  # continuous batching made both
        return mask
    if isinstance(mask, LongerMask) and mask.result is None:  # the model sees to its further keys
        first = _within(mask.first, query, mask.first.shape[3], of_queries, of_keys, None, False)
        return torch.cat([first, mask.more], 3) if first is not None else mask
    is_causal = arguments.get("is_causal") is True
    return _within(mask, query, key.shape[2], of_queries, of_keys, known, is_causal)


def _is_for_other_media(module: torch.nn.Module) -> bool:
    """Some models pass the starts of their text on to an encoder of images or sound."""
    return hasattr(module, "config") and not hasattr(module.config, "vocab_size")


def _within(
    mask: torch.Tensor | None,
    query: torch.Tensor,
    keys: int,
    of_queries: object,
    of_keys: object,
    known: Packing | None,
    is_causal: bool,
) -> torch.Tensor | None:
    """The mask, which also hides the keys of other sequences. It may have a `known` packing."""
    (rows, _, queries, _), has_data = query.shape, not is_traced() and query.is_cpu
    query_starts = starts_of("cu_seq_lens_q", of_queries, rows * queries if has_data else None)
    key_starts = starts_of("cu_seq_lens_k", of_keys, rows * keys if has_data else None)
    if query_starts.shape != key_starts.shape:
        raise ArgumentError("kvattn: `cu_seq_lens_q` and `cu_seq_lens_k` differ in length")
    rules = Visibility(causal=is_causal and mask is None)

    def packing(rules: Visibility) -> Packing:
        return Packing(query_starts, key_starts, (rows, queries, keys), rules)

    if has_data and mask is None:
        return mask_of(packing(rules), query.dtype)
    if has_data and known is not None and _is_same(known, query_starts, key_starts):
        return mask
    if has_data and isinstance(mask, Mask) and not mask.is_array and mask.rules is not None:
        if len(query_starts) == 2 and rows == 1:
            return mask
        is_aligned = torch.equal(query_starts.long(), key_starts.long()) and not mask.rules.position
        if is_aligned and mask.shown is None and mask.shape[2:] == (queries, keys):
            return mask_of(packing(mask.rules), query.dtype)
    own = stock.sdpa_mask(
        rows,
        queries,
        keys,
        mask_function=packing(rules),
        allow_is_causal_skip=False,
        device=query.device,
    )
    assert own is not None
    if mask is None:
        return additive(own, query.dtype)
    mask = additive(mask, query.dtype)
    return torch.where(own, mask, torch.finfo(mask.dtype).min)


def _is_same(packing: Packing, query_starts: torch.Tensor, key_starts: torch.Tensor) -> bool:
    pairs = (packing.query_starts, query_starts), (packing.key_starts, key_starts)
    return all(torch.equal(ours.long(), theirs.long()) for ours, theirs in pairs)
