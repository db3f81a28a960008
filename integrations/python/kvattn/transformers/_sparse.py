"""How a sparse model's choice of keys reaches attention: as `indices`, or as a mask of them."""

import functools
import sys
from collections.abc import Callable
from typing import Any

import torch
from transformers import PreTrainedConfig, masking_utils

from .. import ArgumentError
from ._choice import Choice
from ._lazy import LazyTensor
from ._masks import make_mask, restricted
from ._stored import TokenRange
from ._tracing import is_traced, thread
from ._trade import is_ours
from ._visibility import Visibility


class Chosen(LazyTensor):
    """A mask that shows the keys of a `choice`, unless another that is `under` it hides them."""

    choice: Choice
    under: torch.Tensor | None
    origin: torch.Tensor  # the indices that it was made from

    @classmethod
    def of(
        cls, indices: torch.Tensor, choice: Choice, shape: tuple[int, ...], dtype: torch.dtype
    ) -> "Chosen":
        mask = cls.blank(shape, dtype)
        mask.origin, mask.choice, mask.under = indices, choice, None
        return mask

    def compute(self) -> torch.Tensor:
        _, heads, _, keys = self.shape
        return restricted(self.under, self.choice.as_bools(keys, heads), self.dtype)

    def implied(self, tokens: TokenRange | None) -> Visibility:
        """What else is known of the keys. Formats with shared scales need it."""
        queries, keys = self.shape[2:]
        layer = None if tokens is None else tokens.layer
        is_causal = not (layer and layer.is_sliding) and self.choice.is_causal(keys - queries)
        visible = Visibility(causal=is_causal, position=keys - queries)
        if tokens is None or not tokens.layer.defers or (mask := tokens.layer.step_mask) is None:
            return visible
        shown = mask[:, tokens.first : tokens.end]
        return visible if shown.all() or shown.shape[1] != keys else visible.with_padding(shown)


def take_indices(
    module: torch.nn.Module,
    query: torch.Tensor,
    key: torch.Tensor,
    mask: torch.Tensor | None,
    arguments: dict[str, Any],
) -> torch.Tensor | None:
    """Moves `indices` and `block_indices` from the arguments into the mask."""
    if (indices := arguments.pop("indices", None)) is not None:
        if not (isinstance(mask, Chosen) and mask.origin is indices):
            mask = _limited(mask, "indices", indices, 1, query, key)
    if (blocks := arguments.pop("block_indices", None)) is not None:
        size = getattr(getattr(module, "indexer", None), "block_size", None)
        if not isinstance(size, int) or size < 1:
            raise ArgumentError("kvattn: `block_indices` need the module's indexer.block_size")
        mask = _causal_mask(query, key) if mask is None else mask
        mask = _limited(mask, "block_indices", blocks, size, query, key)
    return mask


def _limited(
    mask: torch.Tensor | None,
    name: str,
    indices: torch.Tensor,
    block: int,
    query: torch.Tensor,
    key: torch.Tensor,
) -> torch.Tensor:
    (rows, heads, queries, _), (_, lists, keys, _) = query.shape, key.shape
    shapes = (rows, queries), (rows, 1, queries), (rows, lists, queries)
    if indices.is_floating_point() or indices.shape[:-1] not in shapes:
        raise ArgumentError(
            f"kvattn: `{name}` are {indices.dtype} of shape {tuple(indices.shape)}; they must be "
            "integers, as [batch][query][count] or [batch][KV head][query][count]"
        )
    choice = Choice.of(indices, keys, block)
    if is_traced() or not indices.is_cpu or (mask is not None and mask.requires_grad):
        return restricted(mask, choice.as_bools(keys, heads), query.dtype)
    has_heads = choice.lists > 1 or (mask is not None and mask.shape[1] > 1)
    shape = rows, heads if has_heads else 1, queries, keys
    chosen = Chosen.of(indices, choice, shape, query.dtype)
    chosen.under = mask
    return chosen


def _causal_mask(query: torch.Tensor, key: torch.Tensor) -> torch.Tensor | None:
    rows, queries, keys, counts = query.shape[0], query.shape[2], key.shape[2], thread.counts
    if counts is None or counts.shape != (rows, keys + 1):
        raise ArgumentError(
            "kvattn: `block_indices` need a mask, or one from create_compression_mask for this pass"
        )
    # The counts may then be those of a later pass.
    if not torch.compiler.is_dynamo_compiling() and torch._C._current_graph_task_id() >= 0:
        raise ArgumentError("kvattn: `block_indices` do not work with activation checkpointing")
    room = -counts[0, 0]  # negative counts stand for a static cache's free room
    places = torch.arange(keys, device=counts.device) + room
    shown = (counts.diff() > 0)[:, places.clamp(max=keys - 1)] & (places < keys)
    return make_mask(
        rows,
        queries,
        keys,
        keys - room - queries,
        attention_mask=shown,
        dtype=query.dtype,
        device=query.device,
    )


def follow_masks() -> None:
    """Wraps two of stock's functions. They change nothing for a model with another attention."""
    build, count = (
        masking_utils.build_attention_mask_from_topk,
        masking_utils.create_compression_mask,
    )

    @functools.wraps(build)
    def build_lazily(
        config: PreTrainedConfig,
        topk_indices: torch.Tensor,
        query_states: torch.Tensor,
        kv_length: int,
    ) -> torch.Tensor | None:
        if is_ours(config) and topk_indices.dim() == 3 and topk_indices.is_cpu and not is_traced():
            return _lazy_mask(topk_indices, kv_length, query_states.dtype)  # type: ignore[no-any-return]
        return build(config, topk_indices, query_states, kv_length)

    @functools.wraps(count)
    def count_and_keep(config: PreTrainedConfig, *args: Any, **kwargs: Any) -> torch.Tensor:  # noqa: ANN401
        counts = count(config, *args, **kwargs)
        if is_ours(config):
            thread.counts = counts
        return counts

    _replace(build, build_lazily)
    _replace(count, count_and_keep)


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _lazy_mask(indices: torch.Tensor, keys: int, dtype: torch.dtype) -> Chosen:
    rows, queries, _ = indices.shape
    return Chosen.of(indices, Choice.of(indices, keys), (rows, 1, queries, keys), dtype)


def _replace(stock: Callable[..., object], ours: Callable[..., object]) -> None:
    """Also in the models that have imported it already."""
    modules = (each for name, each in sys.modules.copy().items() if name.startswith("transformers"))
    for table in (masking_utils.LAYER_PATTERN_TO_MASK_FUNCTION_MAPPING, *map(vars, modules)):
        for name in stock.__name__, "indexed_attention":
            if table.get(name) is stock:
                table[name] = ours
