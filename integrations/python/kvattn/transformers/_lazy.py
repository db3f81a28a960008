"""Tensors that are computed only if a model does more with them than pass them to attention."""

import warnings
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from numpy.typing import NDArray
from torch.utils._pytree import tree_map_only

CPU = torch.device("cpu")
_Self = TypeVar("_Self", bound="LazyTensor")


class FallbackWarning(UserWarning):
    """Stock attention does some of the work. The results are right, but slower."""


def warn_of_fallback(cause: str) -> None:
    """Python's default filter shows each cause once."""
    warnings.warn(f"kvattn: {cause}", FallbackWarning, stacklevel=1)


class LazyTensor(torch.Tensor):
    """It has a shape and a type, but no memory. Every operation on it runs on `computed()`."""

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]
    result: torch.Tensor | None = None

    @classmethod
    def blank(cls: type[_Self], shape: Sequence[int], dtype: torch.dtype) -> _Self:
        return torch.Tensor._make_wrapper_subclass(cls, shape, dtype=dtype, device=CPU)

    def compute(self) -> torch.Tensor:
        raise NotImplementedError

    def check_writable(self) -> None:
        """Called before an operation changes the tensor in place."""

    def computed(self) -> torch.Tensor:
        if self.result is None:
            self.result = self.compute()
        return self.result

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls,
        func: Callable[..., Any],
        types: object,
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> object:
        changed = (kwargs or {}).get("out", args[0] if args else None)
        if func._schema.is_mutable and isinstance(changed, LazyTensor):  # type: ignore[attr-defined]
            changed.check_writable()
        args, kwargs = tree_map_only(LazyTensor, LazyTensor.computed, (args, kwargs or {}))
        return func(*args, **(kwargs or {}))

    # These do not go through the dispatcher.

    def __repr__(self, *, tensor_contents: object = None) -> str:  # type: ignore[override]
        return repr(self.computed())

    def __deepcopy__(self, memo: object) -> torch.Tensor:
        return self.computed().clone()

    def __dlpack__(self, **options: Any) -> object:  # noqa: ANN401
        return self.computed().__dlpack__(**options)

    def numpy(self, *, force: bool = False) -> NDArray[Any]:
        return self.computed().numpy(force=force)

    def tolist(self) -> list[Any]:
        return self.computed().tolist()
