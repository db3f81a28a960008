"""Whether torch is following a computation, to replay it or to differentiate it."""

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


def has_tangent(tensor: torch.Tensor) -> bool:
    """Whether it carries a forward-mode gradient."""
    return forward_ad.unpack_dual(tensor).tangent is not None  # type: ignore[no-untyped-call]


def refuse_tracing(*tensors: torch.Tensor) -> None:
    """A cache's memory is not torch's."""
    if is_traced() or any(map(has_tangent, tensors)):
        raise ArgumentError(
            "kvattn: torch cannot trace or differentiate a cache from make_cache; leave it out"
        )
