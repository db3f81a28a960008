"""What kvattn's attention cannot do, and what becomes of it."""

import dis
import functools
import inspect
import sys
from collections.abc import Callable, Mapping
from typing import Any

import torch

from .. import ArgumentError
from ._lazy import plain
from ._masks import additive
from ._rows import PRECISIONS
from ._tracing import has_tangents, is_transformed
from ._warning import warn_of_fallback

# A dropout of 0 has no effect, and the mask overrules the others.
IGNORED = frozenset({"dropout", "is_causal", "sliding_window", "max_length_q", "max_length_k"})

EAGER = "eager_attention_forward"
Eager = Callable[..., tuple[torch.Tensor, torch.Tensor | None]]


@functools.cache
def _eager_file(kind: type) -> str | None:
    """The file of a module's class, or of a base class, that has an eager attention."""
    files = (each.__module__ for each in kind.__mro__)
    return next((file for file in files if hasattr(sys.modules.get(file), EAGER)), None)


def _eager_in(file: str) -> Eager:
    eager: Eager = getattr(sys.modules[file], EAGER)
    return eager


@functools.cache
def _is_read(file: str | None, name: str) -> bool:
    """Whether an argument can affect eager attention. Models pass it whatever they were given."""
    if file is None:  # and stock's other implementations ignore what they do not know
        return False
    function = inspect.unwrap(_eager_in(file))
    spec = inspect.getfullargspec(function)
    code = ((each.opname, each.argval) for each in dis.get_instructions(function))
    used = (names if isinstance(names, tuple) else (names,) for op, names in code if "FAST" in op)
    reads_all = spec.varkw in function.__code__.co_cellvars or any(spec.varkw in n for n in used)
    return reads_all or name in spec.args or name in spec.kwonlyargs


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _needs_eager(kind: type, name: str) -> bool:
    return name == "output_attentions" or (
        name not in IGNORED and _is_read(_eager_file(kind), name)
    )


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _announce_eager(kind: type, cause: str) -> str | None:
    """Warns, and returns the name of its file. torch.compile runs this outside of its graph."""
    if (file := _eager_file(kind)) is not None:
        warn_of_fallback(f"eager attention takes over, as kvattn's does not support {cause}")
    return file


def obstacle(
    module: torch.nn.Module,
    tensors: Mapping[str, torch.Tensor | None],
    others: Mapping[str, Any],
    in_a_trace: bool,
) -> str | None:
    """Why a call needs stock attention, if it does."""
    given = [name for name, value in others.items() if value is not None and value is not False]
    if others.get("dropout"):
        return "dropout"
    for name in given:
        if _needs_eager(type(module), name):
            return f"the argument `{name}`"
    if in_a_trace and is_transformed():
        return "the transforms of torch.func"
    if has_tangents(tensors.values()):
        return "forward-mode gradients"
    # A recorded graph serves with and without gradients, so it has our operator, which has its own.
    # torch.compile makes one for each case.
    is_compiled = torch.compiler.is_dynamo_compiling() and not torch.compiler.is_exporting()
    needs_gradients = torch.is_grad_enabled() and (is_compiled or not in_a_trace)
    for name, tensor in tensors.items():
        if tensor is None:
            continue
        if tensor.requires_grad and needs_gradients:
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
    kind: type = type(module)
    if (file := _announce_eager(kind, cause)) is None:
        raise ArgumentError(
            f"kvattn: attention does not support {cause}, and {kind.__name__} has no "
            "eager attention to take over"
        )
    mask = None if mask is None else additive(mask, query.dtype)
    outputs, weights = _eager_in(file)(module, query, plain(key), plain(value), mask, **arguments)
    return outputs, weights
