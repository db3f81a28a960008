"""torch's scaled_dot_product_attention: who takes a call, and the operator that a graph records.

The operator looks at sizes only when it runs, so that they add no guard to a graph.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.autograd import forward_ad

from .._errors import ArgumentError
from .._tensors import has_tracing_mode
from . import _sdpa_call
from ._operators import library, varies
from ._sdpa_call import ARITHMETICS, Arithmetic

# A program may have put ours in the place of torch.nn.functional's.
torch_sdpa = torch._C._nn.scaled_dot_product_attention

_PLAIN = (Tensor, torch.nn.Parameter)
_TRACED = (*_PLAIN, FakeTensor, FunctionalTensor)


def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
    arithmetic: Arithmetic = "exact",
) -> Tensor:
    """torch.nn.functional.scaled_dot_product_attention, with the same arguments and meaning.

    It has torch's broadcasting, autocast and errors, and gives results in torch's type and layout.
    Only extreme numbers differ. A NaN or an infinity in a hidden key or value has no effect, and an
    infinity in a visible key gives NaN. A score or a mask's value above 1e37 may give NaN, and
    finite mask values below -1e37 may count as equal.

    torch itself takes these calls:

    - with gradients or dropout, or under torch.func or an sdpa_kernel without flash attention;
    - with other devices or types, nested tensors or subclasses, or both a mask and `is_causal`;
    - with under 32 keys, heads of under 32 dims, or under about 4 million multiplications;
    - with under 32 queries for each KV head, unless the call is large and has no mask;
    - with many queries in a 16-bit type that the CPU's AMX has.

    Args:
        arithmetic: 'exact' multiplies in float32. 'fast' lets bfloat16 tensors multiply in
            bfloat16, and 'relaxed' lets any multiply in 16 or 8 bits.
    """
    check_arithmetic(arithmetic)
    is_traced = _is_traced()
    tensors = (query, key, value) if attn_mask is None else (query, key, value, attn_mask)
    if _are_plain(tensors, is_traced) and _are_usual(dropout_p, is_causal, scale, enable_gqa):
        if torch.is_autocast_enabled("cpu"):
            query, key, value = _autocast(query), _autocast(key), _autocast(value)
            attn_mask = None if attn_mask is None else _autocast(attn_mask)
        call = _operator if is_traced else _sdpa_call.attend
        out = call(query, key, value, attn_mask, is_causal, scale, enable_gqa, arithmetic)
        if out is not None:
            return out
    return torch_sdpa(
        query,
        key,
        value,
        attn_mask=attn_mask,
        dropout_p=dropout_p,
        is_causal=is_causal,
        scale=scale,
        enable_gqa=enable_gqa,
    )


def check_arithmetic(arithmetic: str) -> None:
    if arithmetic not in ARITHMETICS:
        raise ArgumentError(
            f"kvattn: arithmetic is {arithmetic!r}; it must be one of exact, fast, relaxed"
        )


def _is_traced() -> bool:
    if torch.compiler.is_compiling() or torch._C._is_tracing():
        return True
    has_mode = torch._C._len_torch_dispatch_stack() or torch._C._is_torch_function_mode_enabled()
    return bool(has_mode) and has_tracing_mode()


def _are_plain(tensors: tuple[Tensor, ...], is_traced: bool) -> bool:
    """A graph may run without the gradients that it was traced with, so its operator decides."""
    if torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0:
        return False
    kinds = _TRACED if is_traced else _PLAIN
    records = not is_traced and torch.is_grad_enabled()
    for each in tensors:
        if type(each) not in kinds or not each.is_cpu or each.is_nested:
            return False
        if each.layout != torch.strided or (records and each.requires_grad):
            return False
    return True


def _are_usual(dropout_p: object, is_causal: object, scale: object, enable_gqa: object) -> bool:
    return (
        isinstance(dropout_p, (float, int))
        and dropout_p == 0
        and isinstance(is_causal, bool)
        and isinstance(enable_gqa, bool)
        and (scale is None or isinstance(scale, (float, int)))
    )


def _autocast(tensor: Tensor) -> Tensor:
    is_eligible = tensor.is_floating_point() and tensor.dtype != torch.float64
    return tensor.to(torch.get_autocast_dtype("cpu")) if is_eligible else tensor


def _by_torch(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    is_causal: bool,
    scale: float | None,
    enable_gqa: bool,
    arithmetic: str,
) -> Tensor:
    """The operator's result from torch, in the layout that a compiler expects of it."""
    with torch.autocast("cpu", enabled=False):
        out = torch_sdpa(query, key, value, mask, 0, is_causal, scale=scale, enable_gqa=enable_gqa)
    wanted = _sdpa_call.new_output(query, key, value, mask, enable_gqa, out.shape)
    return out if out.stride() == wanted.stride() else wanted.copy_(out)


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _compute(*arguments: Any) -> Tensor:  # noqa: ANN401
    out = _sdpa_call.attend(*arguments)
    return _by_torch(*arguments) if out is None else out


def _differentiate(*arguments: Any) -> Tensor:  # noqa: ANN401
    if any(each is not None and varies(each) for each in arguments[:4]):
        return _by_torch(*arguments)
    with torch._C._AutoDispatchBelowAutograd():
        return _operator(*arguments)


def _under_autocast(*arguments: Any) -> Tensor:  # noqa: ANN401
    """A graph may run under an autocast that it was not traced with."""
    tensors = [None if each is None else _autocast(each) for each in arguments[:4]]
    with torch.autocast("cpu", enabled=False):
        return _operator(*tensors, *arguments[4:])


library.define(
    "sdpa(Tensor query, Tensor key, Tensor value, Tensor? mask, bool is_causal, float? scale, "
    "bool enable_gqa, str arithmetic) -> Tensor"
)
_operator: Callable[..., Tensor] = torch.ops.kvattn.sdpa.default
library.impl("sdpa", _compute, "CompositeExplicitAutograd")
library.impl("sdpa", _differentiate, "Autograd")
library.impl("sdpa", _under_autocast, "AutocastCPU")
torch.library.register_fake("kvattn::sdpa", _by_torch, lib=library)
