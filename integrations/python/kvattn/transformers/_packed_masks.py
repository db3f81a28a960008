"""Masks for packed sequences, from a model's `cu_seq_lens_q` and `cu_seq_lens_k`."""

from dataclasses import replace
from typing import Any, TypeGuard

import torch
from transformers import masking_utils as stock

from .. import ArgumentError
from ._masks import LongerMask, Mask, restricted
from ._packing import Packing, starts_of
from ._tracing import is_traced, thread
from ._visibility import Visibility

WITH_STATE = frozenset({"conv", "linear_attention", "hybrid", "hybrid_sliding"})  # layer types


def mask_of(packing: Packing, dtype: torch.dtype) -> Mask:
    rows, queries, keys = packing.shape
    sizes = dict(batch_size=rows, q_length=queries, kv_length=keys, q_offset=0, kv_offset=0)
    return Mask.of(sizes | dict(mask_function=packing, attention_mask=None, local_size=None), dtype)


def packing_of(mask: torch.Tensor | None, query: torch.Tensor, key: torch.Tensor) -> Packing | None:
    """The packing, if that is all that the mask says."""
    if not _is_only_its_function(mask):
        return None
    packing, shape = mask.arguments["mask_function"], (len(query), query.shape[2], key.shape[2])
    is_whole = shape == (len(key), *mask.shape[2:])
    return packing if isinstance(packing, Packing) and is_whole and packing.shape == shape else None


def _is_only_its_function(mask: torch.Tensor | None) -> TypeGuard[Mask]:
    """Whether its mask function says all: it has no padding, and the model has not touched it."""
    return isinstance(mask, Mask) and not mask.is_array and mask.shown is None


def take_starts(
    module: torch.nn.Module,
    query: torch.Tensor,
    key: torch.Tensor,
    mask: torch.Tensor | None,
    arguments: dict[str, Any],
) -> torch.Tensor | None:
    """Moves `cu_seq_lens_q` and `cu_seq_lens_k` from the arguments into the mask."""
    of_queries, of_keys = (arguments.pop(f"cu_seq_lens_{each}", None) for each in "qk")
    if (of_queries is None and of_keys is None) or _is_for_other_media(module):
        return mask
    if of_queries is None:
        raise ArgumentError("kvattn: `cu_seq_lens_k` needs `cu_seq_lens_q`")
    has_data = not is_traced() and query.is_cpu
    known = packing_of(mask, query, key) if has_data else None
    if known is not None and known.query_starts is of_queries:  # continuous batching made both
        return mask
    (rows, _, queries, _), keys = query.shape, key.shape[2]
    query_starts = starts_of("cu_seq_lens_q", of_queries, rows * queries)
    if query_starts.shape[0] == 2 and rows == 1 and mask is not None:
        return mask
    _check_indexer(module, mask)
    if query.is_cpu:
        _check_layers(module)
    of_keys = of_queries if of_keys is None else of_keys
    key_starts = starts_of("cu_seq_lens_k", of_keys, rows * keys)
    if query_starts.shape != key_starts.shape:
        raise ArgumentError("kvattn: `cu_seq_lens_q` and `cu_seq_lens_k` differ in length")
    if known is not None and _is_same(known, query_starts, key_starts):
        return mask
    rules = Visibility(causal=mask is None and arguments.get("is_causal") is True)
    packing = Packing(query_starts, key_starts, (rows, queries, keys), rules)
    if has_data and (own := rules if mask is None else _rules_within(mask, packing)):
        return mask_of(replace(packing, rules=own), query.dtype)
    if getattr(getattr(module, "config", None), "attention_chunk_size", None):
        mask = _with_own_chunks(mask, packing, has_data)
    return _as_array(packing, mask, query)


def _is_for_other_media(module: torch.nn.Module) -> bool:
    """Some models pass the starts of their text on to an encoder of images or sound."""
    return hasattr(module, "config") and not hasattr(module.config, "vocab_size")


def _check_indexer(module: torch.nn.Module, mask: torch.Tensor | None) -> None:
    """Stock's mask for an indexer has one axis if the model has told it of the starts."""
    if getattr(module, "indexer", None) is not None or isinstance(mask, LongerMask):
        if thread.counts is not None and thread.counts.dim() > 1:
            raise ArgumentError(
                "kvattn: this model's indexer does not keep packed sequences apart; pad them"
            )


def _check_layers(module: torch.nn.Module) -> None:
    """On a CPU, stock's layers with a state either refuse the starts or ignore them."""
    kinds = getattr(getattr(module, "config", None), "layer_types", None) or ()
    if any(kind in WITH_STATE for kind in kinds):
        raise ArgumentError(
            "kvattn: this model's recurrent or convolutional layers do not keep packed sequences "
            "apart; pad them"
        )


def _with_own_chunks(
    mask: torch.Tensor | None, packing: Packing, has_data: bool
) -> torch.Tensor | None:
    """Stock counts chunks from a row's start, unless it has found the sequences by itself."""
    if not has_data or not _is_same(packing, packing.key_starts, packing.query_starts):
        raise ArgumentError(
            "kvattn: chunked attention takes `cu_seq_lens_q` only on a CPU, outside of a graph and "
            "with no cached tokens; pass just the `position_ids`, with use_cache=False"
        )
    return mask.with_chunks_from(packing.firsts()) if isinstance(mask, Mask) else mask


def _rules_within(mask: torch.Tensor, packing: Packing) -> Visibility | None:
    """The mask's rules, if they are all that it says and hold from each sequence's start."""
    if not _is_only_its_function(mask):
        return None
    if mask.rules is None or mask.rules.position or mask.shape[2:] != packing.shape[1:]:
        return None
    is_aligned = _is_same(packing, packing.key_starts, packing.query_starts)
    return mask.rules if is_aligned else None


def _as_array(packing: Packing, mask: torch.Tensor | None, query: torch.Tensor) -> torch.Tensor:
    own = stock.sdpa_mask(
        *packing.shape, mask_function=packing, allow_is_causal_skip=False, device=query.device
    )
    assert own is not None
    return restricted(mask, own, query.dtype)


def _is_same(packing: Packing, query_starts: torch.Tensor, key_starts: torch.Tensor) -> bool:
    pairs = (packing.query_starts, query_starts), (packing.key_starts, key_starts)
    return all(torch.equal(ours.long(), theirs.long()) for ours, theirs in pairs)
