"""What the extension module needs to know of NumPy and torch, beyond DLPack."""

import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Protocol, TypeGuard

import numpy as np

from ._errors import ArgumentError

if TYPE_CHECKING:
    import torch


class Tensor(Protocol):
    """A NumPy array, a torch tensor, or any other that DLPack can share."""

    def __dlpack_device__(self) -> tuple[int, int]: ...


def _is_torch(tensor: object) -> TypeGuard["torch.Tensor"]:
    return isinstance(tensor, getattr(sys.modules.get("torch"), "Tensor", ()))


def has_tracing_mode() -> bool:
    """Whether torch runs under make_fx or torch.export, or on fake tensors."""
    torch = sys.modules["torch"]
    kinds = torch._C._TorchDispatchModeKey
    return bool(
        torch._C._get_dispatch_mode(kinds.PROXY)
        or torch._C._get_dispatch_mode(kinds.FAKE)
        or torch._ops._get_dispatch_mode_pre_dispatch(kinds.PROXY)
    )


def plain_property(native: property) -> property:
    """The same property, with a getter that is a Python function."""
    getter: Any = native.fget
    return property(lambda self: getter(self), doc=native.__doc__)


def plain_method(native: object) -> object:
    """The same method, as CPython's `instancemethod`. No module or stable ABI names that type."""
    kind: Any = next(kind for kind in object.__subclasses__() if kind.__name__ == "instancemethod")
    return kind(native)


def empty_like(model: object, shape: Sequence[int], dtype: str | None) -> object:
    """A new tensor of torch if the model is one, and else of NumPy."""
    if _is_torch(model):
        return model.new_empty(shape, dtype=getattr(sys.modules["torch"], dtype) if dtype else None)
    return np.empty(shape, dtype or (model.dtype if isinstance(model, np.ndarray) else np.float32))


def as_tensor(name: str, numbers: object) -> object:
    if hasattr(numbers, "__dlpack__"):
        return numbers
    problem = f"kvattn: {name} is a {type(numbers).__name__} that makes no array of numbers"
    try:
        array = np.asarray(numbers)
    except (ValueError, RuntimeError) as error:
        raise ArgumentError(f"{problem}: {error}") from None
    if array.dtype.kind not in "biuf":
        raise ArgumentError(f"{problem}; pass a list or a tensor")
    return array


def as_float32(tensor: object) -> object:
    return tensor.float() if _is_torch(tensor) else np.asarray(tensor, np.float32)


def flaw(tensor: object, is_output: bool) -> str:
    """Why a tensor could not be read or written, as the rest of a sentence that names it."""
    if not hasattr(tensor, "__dlpack__"):
        return f"is a {type(tensor).__name__}; it must be a NumPy array or a torch tensor"
    if "cpu" not in str(device := getattr(tensor, "device", "cpu")).lower():
        return f"is on the device {device}; it must be on the CPU"
    if _is_torch(tensor) and tensor.is_neg():
        return "is a lazily negated tensor; call resolve_neg() on it"
    if is_output and isinstance(tensor, np.ndarray) and not tensor.flags.writeable:
        return "is read-only; it must be writable"
    try:
        tensor.__dlpack__()
    except Exception as error:
        return f"(of type {getattr(tensor, 'dtype', '?')}) cannot be shared through DLPack: {error}"
    return "cannot be shared through DLPack; pass a NumPy array or a plain torch tensor"
