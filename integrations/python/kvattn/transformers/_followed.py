"""Lazy tensors that stay lazy through the operations that they know, and compute for any other."""

import weakref
from collections.abc import Callable, Sequence
from typing import Any, Self

import torch
from torch.utils._pytree import tree_map_only

from ._lazy import CPU, LazyTensor
from ._tracing import has_tangents

Call = Callable[..., Any]
VIEWS = frozenset({"view", "transpose", "permute", "split", "expand", "squeeze", "unsqueeze"})


class Followed(LazyTensor):
    """It sees whole calls, such as `matmul`, which the dispatcher would get only in pieces."""

    def is_followed(self) -> bool:
        return self.has_lazy_views()

    def follow(self, name: str, call: Call, args: Sequence[Any], named: dict[str, Any]) -> object:
        """The result of a call that has this tensor in it, or None to run that as usual."""
        raise NotImplementedError

    @classmethod
    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def __torch_function__(
        cls,
        func: Call,
        types: Sequence[type],
        args: Sequence[Any] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> object:
        name, named = getattr(func, "__name__", ""), kwargs or {}
        if not all(issubclass(each, LazyTensor) or each is torch.Tensor for each in types):
            args, named = tree_map_only(Followed, Followed.computed, (args, named))
            return func(*args, **named)  # such as a quantized weight, which has its own rules
        with torch._C.DisableTorchFunctionSubclass():
            if name != "__get__" and not torch.is_autocast_enabled("cpu"):
                for each in args[0] if name == "cat" and args else args:
                    if isinstance(each, Followed) and each.is_followed():
                        if (result := each.follow(name, func, args, named)) is not None:
                            return result
            return func(*args, **named)


class Source:
    """A contiguous array that is not computed yet. Its views share its memory once it is."""

    def __init__(self, shape: Sequence[int], dtype: torch.dtype) -> None:
        self.shape, self.dtype = tuple(shape), dtype
        self.result: torch.Tensor | None = None
        self.copies: list[weakref.ref[Source]] = []  # computed with it, before it can change

    def compute(self) -> torch.Tensor:
        raise NotImplementedError

    def whole(self) -> torch.Tensor:
        if self.result is None:
            self.result = self.compute()
            compute_living(self.copies)
        return self.result

    def check_writable(self) -> None:
        """Called before an operation changes a view of it in place."""


def compute_living(sources: list[weakref.ref[Source]]) -> None:
    """Empties the list."""
    while sources:
        if (source := sources.pop()()) is not None:
            source.whole()


class Strided(Followed):
    """A view of a source. Its `outline` is that view of a tensor without memory."""

    source: Source
    outline: torch.Tensor

    @classmethod
    def of(cls, source: Source, outline: torch.Tensor | None = None) -> Self:
        if outline is None:
            outline = torch.empty(source.shape, dtype=source.dtype, device="meta")
        view = torch.Tensor._make_wrapper_subclass(
            cls,
            outline.shape,
            outline.stride(),
            outline.storage_offset(),
            dtype=source.dtype,
            device=CPU,
        )
        view.source, view.outline = source, outline
        return view

    def compute(self) -> torch.Tensor:
        return viewed(self.source.whole(), self.outline)

    def check_writable(self) -> None:
        self.source.check_writable()

    def has_lazy_views(self) -> bool:
        return self.source.result is None

    def has_strides(self, *strides: int) -> bool:
        """An axis of length 1 has any."""
        own = zip(self.outline.shape, self.outline.stride(), strides, strict=False)
        return self.outline.dim() == len(strides) and all(n < 2 or a == b for n, a, b in own)

    def follow(self, name: str, call: Call, args: Sequence[Any], named: dict[str, Any]) -> object:
        if args[0] is not self or not (name in VIEWS or name == "__getitem__"):
            return None
        # As an index, a list makes a copy.
        if not _are_sizes(
            (*args[1:], *named.values()), (tuple, list) if name in VIEWS else (tuple,)
        ):
            return None
        outline = call(self.outline, *args[1:], **named)
        if isinstance(outline, torch.Tensor):
            return self.of(self.source, outline)
        return tuple(self.of(self.source, each) for each in outline)


def viewed(whole: torch.Tensor, outline: torch.Tensor) -> torch.Tensor:
    offset = whole.storage_offset() + outline.storage_offset()
    return whole.as_strided(outline.shape, outline.stride(), offset)


def is_constant(tensor: object, dtype: torch.dtype) -> bool:
    """Whether it is an ordinary tensor of that type, for which no gradient is due."""
    return (
        isinstance(tensor, torch.Tensor)
        and type(tensor) in (torch.Tensor, torch.nn.Parameter)
        and (tensor.dtype, tensor.layout, tensor.is_cpu) == (dtype, torch.strided, True)
        and not (tensor.requires_grad and torch.is_grad_enabled())
        and not has_tangents([tensor])
    )


def _are_sizes(argument: Any, groups: tuple[type, ...]) -> bool:  # noqa: ANN401
    """Whether it has only sizes and slices, in `groups` of those types."""
    if isinstance(argument, groups):
        return all(_are_sizes(each, groups) for each in argument)  # type: ignore[attr-defined]
    return argument is None or argument is ... or type(argument) in (int, slice)
