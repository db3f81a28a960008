"""Tensors that are computed only if a model does more with them than pass them to attention."""

from collections.abc import Callable, Sequence
from typing import Any, SupportsIndex, TypeVar

import torch
from numpy.typing import NDArray
from torch.utils._pytree import tree_map_only

CPU = torch.device("cpu")
aten = torch.ops.aten
_Self = TypeVar("_Self", bound="LazyTensor")


class LazyTensor(torch.Tensor):
    """A tensor with a shape and a type, but no memory. Every operation runs on `computed()`."""

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]
    result: torch.Tensor | None = None

    @classmethod
    def blank(cls: type[_Self], shape: Sequence[int], dtype: torch.dtype) -> _Self:
        return torch.Tensor._make_wrapper_subclass(cls, shape, dtype=dtype, device=CPU)

    def compute(self) -> torch.Tensor:
        raise NotImplementedError

    def check_writable(self) -> None:
        """Called before an operation changes the tensor in place."""

    def has_lazy_views(self) -> bool:
        return self.result is None

    def sliced(self, axis: int, first: int, end: int) -> "LazyTensor | None":
        """A slice that is still lazy, if there can be one."""
        return None

    def followed_by(self, more: torch.Tensor, axis: int) -> "LazyTensor | None":
        """A concatenation that is still lazy, if there can be one."""
        return None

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
        if args and isinstance(args[0], LazyTensor) and args[0].has_lazy_views():
            if (view := args[0]._lazy_view(func, *args[1:])) is not None:
                return view
        if func is aten.cat.default and len(args) == len(args[0]) == 2:
            (first, more), axis = args
            if isinstance(first, LazyTensor) and first.has_lazy_views():
                if (joined := first.followed_by(more, axis)) is not None:
                    return joined
        changed = (kwargs or {}).get("out", args[0] if args else None)
        if func._schema.is_mutable and isinstance(changed, LazyTensor):  # type: ignore[attr-defined]
            changed.check_writable()
        args, kwargs = tree_map_only(LazyTensor, LazyTensor.computed, (args, kwargs or {}))
        return func(*args, **(kwargs or {}))

    def _lazy_view(self, func: object, *args: Any) -> "LazyTensor | None":  # noqa: ANN401
        if func is aten.alias.default:
            return self.sliced(0, 0, self.shape[0])
        if func is aten.slice.Tensor:
            axis, first, end, step = args + (0, None, None, 1)[len(args) :]
            chosen = range(self.shape[axis])[first:end:step]
            if chosen and step == 1:
                return self.sliced(axis % self.dim(), chosen.start, chosen.stop)
        if func is aten.select.int:
            return Selected.of(self, *args)
        return None

    def to(self, *args: Any, **kwargs: Any) -> torch.Tensor:  # noqa: ANN401
        probe = torch.empty(0, dtype=self.dtype, device=CPU)
        return self if probe.to(*args, **kwargs) is probe else self.computed().to(*args, **kwargs)

    # These do not reach the dispatcher as operations on this tensor.

    def __repr__(self, *, tensor_contents: object = None) -> str:  # type: ignore[override]
        return repr(self.computed())

    def __reduce_ex__(self, protocol: SupportsIndex) -> str | tuple[Any, ...]:
        return self.computed().__reduce_ex__(protocol)  # type: ignore[no-any-return, no-untyped-call]

    def __deepcopy__(self, memo: object) -> torch.Tensor:
        return self.computed().clone()

    def __setitem__(self, index: Any, value: Any) -> None:  # noqa: ANN401
        self.check_writable()
        self.computed()[index] = value

    def __dlpack__(self, **options: Any) -> object:  # noqa: ANN401
        return self.computed().__dlpack__(**options)

    def numpy(self, *, force: bool = False) -> NDArray[Any]:
        return self.computed().numpy(force=force)

    def tolist(self) -> list[Any]:
        return self.computed().tolist()


class Selected(LazyTensor):
    """One index along an axis, which some models take only for its shape."""

    whole: tuple[LazyTensor, int, int]

    @classmethod
    def of(cls, source: LazyTensor, axis: int, index: int) -> "Selected":
        shape = torch.empty(source.shape, device="meta").select(axis, index).shape
        selected = cls.blank(shape, source.dtype)
        selected.whole = source, axis, index
        return selected

    def compute(self) -> torch.Tensor:
        source, axis, index = self.whole
        return source.computed().select(axis, index)


def plain(tensor: torch.Tensor, rows: int | None = None) -> torch.Tensor:
    """Computes a lazy tensor, and broadcasts a batch of one to so many `rows`."""
    if isinstance(tensor, LazyTensor):
        tensor = tensor.computed()
    return tensor if rows is None or rows == tensor.shape[0] else tensor.expand(rows, -1, -1, -1)
