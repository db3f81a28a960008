"""transformers' continuous batching, which `generate_batch` runs, with its own pages.

It takes only stock's attention, by name, so three of its public methods are wrapped. They change
nothing for a model with another attention.
"""

import functools
from typing import TYPE_CHECKING

import torch
from transformers import PreTrainedModel
from transformers.generation import continuous_batching as stock

from .._arguments import PAGE_SIZES
from ._enable import has_own_formats
from ._hooks import Arguments, Method
from ._packed_masks import mask_of
from ._packing import Packing, Paged
from ._trade import is_ours
from ._visibility import Visibility
from ._warning import warn_of_fallback

if TYPE_CHECKING:
    from transformers.generation.continuous_batching.cache_allocators import CacheAllocator
    from transformers.generation.continuous_batching.input_outputs import ContinuousBatchingIOs


def follow_batching() -> None:
    """If a release lacks one of the methods, it goes on refusing our attention."""
    try:
        places: tuple[tuple[type, str, Method], ...] = (
            (stock.ContinuousBatchingManager, "switch_to_cb_friendly_attn", _keep_attention),
            (stock.input_outputs.ContinuousBatchingIOs, "get_model_kwargs", _add_masks),
            (stock.PagedAttentionCache, "update", _update),
        )
        methods = [getattr(kind, name) for kind, name, _ in places]
    except AttributeError:
        return
    for (kind, name, hook), method in zip(places, methods, strict=True):
        setattr(kind, name, _wrapped(method, hook))


def _wrapped(method: Method, hook: Method) -> Method:
    @functools.wraps(method)
    def wrapper(*args: object, **kwargs: object) -> object:
        return hook(method, *args, **kwargs)

    return wrapper


def _keep_attention(
    method: Method, manager: object, model: PreTrainedModel, *args: object, **kwargs: object
) -> None:
    if not is_ours(model.config.get_text_config()) or model.device.type != "cpu":
        method(manager, model, *args, **kwargs)
    elif has_own_formats(model):
        warn_of_fallback(
            "continuous batching has its own cache, in the model's type, so the configuration and "
            "sample_below that enable was given do not apply to it"
        )


def _add_masks(
    method: Method, step: "ContinuousBatchingIOs", *args: object, **kwargs: object
) -> Arguments:
    """Stock makes masks for its own attention only. Ours are rules, with no array.

    A manager that was made for our attention never makes any, even if the model has stock's by now.
    """
    named: Arguments = method(step, *args, **kwargs)
    lacks_masks = step.attention_mask is None and stock.utils.attn_mask_is_needed(step.config)
    if not (is_ours(step.config) or (lacks_masks and named["input_ids"].is_cpu)):
        return named
    masks, queries = {}, named["input_ids"].shape[1]
    for kind, allocator in step.cache.cache_allocators.items():
        slots, starts = named["read_index"][allocator.index], named["cu_seq_lens_k"][kind]
        rules = Visibility(causal=True, window=getattr(allocator, "sliding_window", None))
        tables = None
        if _is_paged(allocator) and len(slots):
            tables = _tables_of(slots, starts, allocator.tokens_per_page)
        shape = 1, queries, len(slots) or queries
        packing = Packing(named["cu_seq_lens_q"], starts, shape, rules, tables)
        mask = mask_of(packing, step.model_dtype)
        masks[kind] = mask.computed() if lacks_masks else mask
    named["attention_mask"] = masks if len(masks) > 1 else masks.popitem()[1]
    return named


def _is_paged(allocator: "CacheAllocator") -> bool:
    """Whether a View can read it. A step overwrites a sliding layer's ring, and MLA expands."""
    is_full = type(allocator).__name__ == "FullAttentionCacheAllocator"
    return is_full and allocator.tokens_per_page in PAGE_SIZES


def _tables_of(slots: torch.Tensor, starts: torch.Tensor, page_size: int) -> torch.Tensor:
    """[sequence][page], from the slot of each token."""
    firsts = starts[:-1, None] + torch.arange(0, int(starts.diff().max()), page_size)
    return slots[firsts.clamp(max=len(slots) - 1)] // page_size


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _update(
    method: Method,
    cache: stock.PagedAttentionCache,
    key_states: torch.Tensor,
    value_states: torch.Tensor,
    layer_idx: int,
    kwargs: Arguments,
) -> object:
    """Stock stores the new tokens, but does not copy out all the old ones."""
    allocator, reads = cache.layer_to_allocator[layer_idx], kwargs["read_index"]
    if not (is_ours(cache.config) and _is_paged(allocator) and len(reads[allocator.index])):
        return method(cache, key_states, value_states, layer_idx, kwargs)
    kwargs["read_index"] = [slots[:0] for slots in reads]
    method(cache, key_states, value_states, layer_idx, kwargs)
    kwargs["read_index"] = reads
    pages = allocator.get_cache_for_block_table(layer_idx)
    return tuple(Paged.of(each, reads[allocator.index]) for each in pages)
