"""What kvattn's attention cannot do, and what becomes of it."""

import sys
from collections.abc import Mapping
from typing import Any

import torch

from .. import ArgumentError
from ._layer import PRECISIONS
from ._lazy import LazyTensor
from ._masks import additive
from ._warning import warn_of_fallback

# Models pass these on to attention, whose result they do not affect. Positions are in the mask.
WITHOUT_EFFECT = frozenset(
    "cache_position deterministic labels logits_to_keep num_items_in_batch output_hidden_states "
    "output_router_logits position_ids return_dict use_cache".split()
)
# These choose keys. A model need not put them in the mask, and eager attention would not read them.
REFUSED = frozenset({"indices", "block_indices"})


def obstacle(
    tensors: Mapping[str, torch.Tensor | None], dropout: float, others: Mapping[str, Any]
) -> str | None:
    """Why a call needs stock attention, if it does."""
    given = [name for name, value in others.items() if value is not None and value is not False]
    for name in REFUSED.intersection(given):
        raise ArgumentError(f"kvattn: attention does not take `{name}`; use another implementation")
    for name in given:
        if name not in WITHOUT_EFFECT:
            return f"the argument `{name}`"
    if dropout:
        return "dropout"
    for name, tensor in tensors.items():
        if tensor is None:
            continue
        if tensor.requires_grad and torch.is_grad_enabled():
            return "gradients; for inference, use torch.no_grad()"
        if not tensor.is_cpu:
            return f"tensors on {tensor.device}"
        if tensor.dtype not in PRECISIONS and (name, tensor.dtype) != ("mask", torch.bool):
            return f"{tensor.dtype} in the {name}"
        if tensor.dim() != (1 if name == "sinks" else 4):
            return f"{tensor.dim()} axes in the {name}"
    return None


def stock_attention(
    cause: str,
    module: torch.nn.Module,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    mask: torch.Tensor | None,
    arguments: Mapping[str, Any],
) -> tuple[torch.Tensor, torch.Tensor | None]:
    """Runs the eager attention that the module's own file has."""
    files = (sys.modules[kind.__module__] for kind in type(module).__mro__)
    eager = next(
        filter(None, (getattr(file, "eager_attention_forward", None) for file in files)), None
    )
    if eager is None:
        raise ArgumentError(
            f"kvattn: attention does not support {cause}, and {type(module).__name__} has no "
            "eager attention to take over"
        )
    warn_of_fallback(f"eager attention takes over, as kvattn's does not support {cause}")
    key, value = (
        each.computed() if isinstance(each, LazyTensor) else each for each in (key, value)
    )
    mask = None if mask is None else additive(mask, query.dtype)
    outputs, weights = eager(module, query, key, value, mask, **arguments)
    return outputs, weights
