"""Whether torch is following a computation, to replay it or to differentiate it."""

from collections.abc import Iterable

import torch
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import get_proxy_mode

from .. import ArgumentError


def is_transformed() -> bool:
    """Whether a function of torch.func is running, such as `jvp` or `vmap`."""
    return torch._C._are_functorch_transforms_active()


def is_traced() -> bool:
    """Whether only torch's operations count. torch.compile breaks its graph around ours."""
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
