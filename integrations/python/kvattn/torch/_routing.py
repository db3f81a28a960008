"""The context in which torch's own scaled_dot_product_attention is kvattn's."""

from collections.abc import Callable, Sequence
from functools import partial
from types import FunctionType
from typing import Any

import torch
from torch import nn, overrides
from torch.nn import functional

from ._sdpa import check_arithmetic, scaled_dot_product_attention, torch_sdpa
from ._sdpa_call import ARITHMETICS, Arithmetic

_multi_head = functional.multi_head_attention_forward
_ENCODER_ARGUMENTS = ("src", "mask", "src_key_padding_mask")


class route_sdpa(overrides.TorchFunctionMode):
    """Within it, this thread's calls of torch's scaled_dot_product_attention go to kvattn's.

    That holds under any name that the function was imported by, and in nn.MultiheadAttention.

    Args:
        arithmetic: As for `scaled_dot_product_attention`.
    """

    def __init__(self, *, arithmetic: Arithmetic = "exact") -> None:
        check_arithmetic(arithmetic)
        self.arithmetic = arithmetic
        if not torch.compiler.is_compiling():
            nn.TransformerEncoder.__call__ = _call_encoder  # type: ignore[method-assign]

    def __torch_function__(
        self,
        func: Callable[..., object],
        types: Sequence[type],
        args: Sequence[Any] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> object:
        if func is torch_sdpa:
            return scaled_dot_product_attention(*args, **(kwargs or {}), arithmetic=self.arithmetic)
        if func is _multi_head and all(each is torch.Tensor for each in types):
            return _call_multi_head(self.arithmetic, *args, **(kwargs or {}))
        return func(*args, **kwargs) if kwargs else func(*args)


def _call_encoder(encoder: nn.TransformerEncoder, *args: Any, **kwargs: Any) -> object:  # noqa: ANN401
    """Any mode turns off torch's fused path, so routing pauses where that path is the better."""
    if (
        not torch.compiler.is_compiling()
        and isinstance(overrides._get_current_function_mode(), route_sdpa)  # type: ignore[no-untyped-call]
        and _is_best_fused(encoder, dict(zip(_ENCODER_ARGUMENTS, args, strict=False)) | kwargs)
    ):
        with overrides._pop_mode_temporarily():
            return _call_encoder(encoder, *args, **kwargs)
    return nn.Module.__call__(encoder, *args, **kwargs)


def _is_best_fused(encoder: nn.TransformerEncoder, arguments: dict[str, Any]) -> bool:
    """That path skips padding, for which it gives zeros, and is quicker on short sequences."""
    can_fuse = getattr(encoder, "use_nested_tensor", False) and not encoder.training
    if not can_fuse or not torch.backends.mha.get_fastpath_enabled():
        return False
    source = arguments.get("src")
    if not isinstance(source, torch.Tensor) or source.dim() != 3:
        return False
    is_padded = source.is_nested or arguments.get("src_key_padding_mask") is not None
    return is_padded or source.shape[1] < 1024


@torch.compiler.allow_in_graph  # type: ignore[untyped-decorator]
def _call_multi_head(arithmetic: Arithmetic, *args: object, **kwargs: object) -> object:
    """torch.compile cannot follow torch's function line by line, but its backends can trace it."""
    return _MULTI_HEADS[arithmetic](*args, **kwargs)


def _multi_head_with(arithmetic: Arithmetic) -> Callable[..., object]:
    """torch's function, but that it finds ours. A mode does not see the calls within a call."""
    ours = partial(scaled_dot_product_attention, arithmetic=arithmetic)
    names = vars(functional) | {"scaled_dot_product_attention": ours}
    names["has_torch_function"] = lambda _: False  # or it hands any other mode torch's function
    return FunctionType(_multi_head.__code__, names, None, _multi_head.__defaults__)


_MULTI_HEADS = {each: _multi_head_with(each) for each in ARITHMETICS}
