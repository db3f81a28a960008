"""Whether torch is following a computation, to replay it or to differentiate it."""

import threading
from collections.abc import Iterable

import torch
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import get_proxy_mode

from .. import ArgumentError

OUTSIDE = "kvattn's cache lies outside of any graph; for fullgraph=True, use one of stock's"


class _Thread(threading.local):
    """What a pass tells its attention. torch.compile can follow this, but not a ContextVar."""

    def __init__(self) -> None:
        self.is_in_step = False  # a model is running on one of our caches
        # The latest of stock's masks for an indexer: how many tokens lie before each position of a
        # row. A model that chooses blocks gives attention no mask, though they may have padding.
        self.counts: torch.Tensor | None = None


thread = _Thread()


def is_transformed() -> bool:
    """Whether a function of torch.func is running, such as `jvp` or `vmap`."""
    return torch._C._are_functorch_transforms_active()


def is_traced() -> bool:
    """Whether only torch's operations count.

    In a pass on one of our caches, torch.compile breaks its graph around ours instead.
    """
    if torch.compiler.is_dynamo_compiling():
        return not thread.is_in_step
    return torch.jit.is_tracing() or is_transformed() or get_proxy_mode() is not None  # type: ignore[attr-defined, no-untyped-call]


def has_tangents(tensors: Iterable[torch.Tensor | None]) -> bool:
    """Whether any carries a forward-mode gradient."""
    return forward_ad._current_level >= 0 and any(
        each is not None and forward_ad.unpack_dual(each).tangent is not None  # type: ignore[no-untyped-call]
        for each in tensors
    )


def refuse_tracing(*tensors: torch.Tensor, may_be_traced: bool = True) -> None:
    """A cache's memory is not torch's."""
    if (may_be_traced and is_traced()) or has_tangents(tensors):
        raise ArgumentError(
            "kvattn: torch cannot trace or differentiate a cache from make_cache; leave it out"
        )
