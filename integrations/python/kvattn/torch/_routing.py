"""The context in which torch's own scaled_dot_product_attention is kvattn's."""

from collections.abc import Callable, Sequence
from functools import cache, partial
from types import FunctionType
from typing import Any

import torch
from torch import nn, overrides
from torch._dynamo.eval_frame import skip_code
from torch.nn import functional

from ._sdpa import check_arithmetic, scaled_dot_product_attention, torch_sdpa
from ._sdpa_call import ARITHMETICS, Arithmetic

_multi_head = functional.multi_head_attention_forward
_ENCODER_ARGUMENTS = ("src", "mask", "src_key_padding_mask")


class route_sdpa(overrides.TorchFunctionMode):
    """Within it, this thread's calls of torch's scaled_dot_product_attention go to kvattn's.

    That holds under any name that the function was imported by, and in nn.MultiheadAttention with
    `need_weights=False`, but not in TorchScript. It may be nested.

    As under any TorchFunctionMode, torch's layers leave their fused inference path. Routing pauses,
    so that the path stays, in these calls:

    - nn.TransformerEncoder on a padded batch or under 1,024 tokens, where that path is the faster,
      and any subclass of it with its own `forward`. Call the module and not its `forward`, or the
      padding's outputs are not the fused path's zeros;
    - nn.MultiheadAttention on nested tensors.

    For that, the first route_sdpa wraps the `__call__` of both classes. torch.compile always keeps
    the fused path, which has no call to route. `torch.backends.mha.set_fastpath_enabled(False)`
    turns it off everywhere.

    Args:
        arithmetic: As for `scaled_dot_product_attention`.
    """

    def __init__(self, *, arithmetic: Arithmetic = "exact") -> None:
        check_arithmetic(arithmetic)
        self.arithmetic = arithmetic
        if not torch.compiler.is_compiling():
            _keep_fused_paths()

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


# A graph may inline it. Where torch.compile runs code eagerly, it would compile each operation.
skip_code(route_sdpa.__torch_function__.__code__)


@cache
def _keep_fused_paths() -> None:
    """Any mode turns off torch's fused paths. A mode that compiles cannot act on entry or exit."""
    _pause_in(nn.TransformerEncoder, _is_best_fused)
    _pause_in(nn.MultiheadAttention, _has_nested_query)


def _pause_in(kind: Any, pauses: Callable[..., bool]) -> None:  # noqa: ANN401
    """Wraps the class's __call__ for good, so outside routing it must do just what it did."""
    own = vars(kind).get("__call__")

    def call(module: nn.Module, /, *args: object, **kwargs: object) -> object:
        has_mode = not torch.compiler.is_compiling() and torch._C._is_torch_function_mode_enabled()
        if has_mode and _must_pause(pauses, module, args, kwargs):
            with overrides._pop_mode_temporarily():
                return call(module, *args, **kwargs)
        if own is not None:
            return own(module, *args, **kwargs)
        return super(kind, module).__call__(*args, **kwargs)

    skip_code(call.__code__)
    kind.__call__ = call


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _must_pause(pauses: Callable[..., bool], *call: object) -> bool:
    mode = overrides._get_current_function_mode()  # type: ignore[no-untyped-call]
    return isinstance(mode, route_sdpa) and pauses(*call)


def _has_nested_query(_: nn.Module, args: Sequence[object], kwargs: dict[str, object]) -> bool:
    """Only the fused path takes one."""
    query = args[0] if args else kwargs.get("query")
    return isinstance(query, torch.Tensor) and query.is_nested


def _is_best_fused(encoder: nn.Module, args: Sequence[object], kwargs: dict[str, object]) -> bool:
    """That path skips padding, for which it gives zeros, and is quicker on short sequences."""
    can_fuse = getattr(encoder, "use_nested_tensor", False)
    if not can_fuse or not torch.backends.mha.get_fastpath_enabled():
        return False
    if all(each.training for each in encoder.modules()):
        return False
    if type(encoder).forward is not nn.TransformerEncoder.forward:
        return True  # its arguments do not tell whether it pads
    arguments = dict(zip(_ENCODER_ARGUMENTS, args, strict=False)) | kwargs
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
