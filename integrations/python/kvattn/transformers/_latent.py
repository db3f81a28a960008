"""MLA without expanding its cache.

Such a model projects every cached latent to each head's key and value, in each step. That stays
lazy here. Attention then applies the projection to its queries and outputs instead.
"""

import weakref
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from .. import ArgumentError
from ._followed import Call, Followed, Source, Strided, is_constant, viewed
from ._lazy import CPU, plain
from ._reading import attend_to_cache
from ._rows import Options
from ._stored import Stored, TokenRange
from ._visibility import Visibility


class Latent(Stored, Followed):
    """The latents that a model has stored as keys, or their rotary parts as values."""

    def follow(self, name: str, call: Call, args: Sequence[Any], named: dict[str, Any]) -> object:
        if args[0] is not self or named:
            return None
        if name == "expand" and not self.is_keys:
            part = Expanded.of(Projection(self, None))
            return part.follow(name, call, (part, *args[1:]), named)
        if name == "linear" and self.is_keys and all(bias is None for bias in args[2:]):
            weight = args[1]
            if is_constant(weight, self.dtype) and weight.shape[1:] == self.shape[3:]:
                return Expanded.of(Projection(self, weight))
        return None


class Projection(Source):
    """Stored tokens times a `weight`, or without one as they are."""

    def __init__(self, stored: Latent, weight: torch.Tensor | None) -> None:
        width = stored.shape[3] if weight is None else len(weight)
        super().__init__((*stored.shape[:3], width), stored.dtype)
        self.stored = stored
        self._weight = None if weight is None else weight.detach()  # its `.data` may be replaced
        self._version = _version_of(weight)
        if stored.tokens.layer.is_in_step:
            stored.tokens.layer.derived.append(weakref.ref(self))

    @property
    def weight(self) -> torch.Tensor | None:
        if _version_of(self._weight) != self._version:
            raise ArgumentError(
                "kvattn: the weight of MLA's projection was changed in place before attention had "
                "applied it; project with a copy of it"
            )
        return self._weight

    def was_changed(self) -> bool:
        """Whether it has been computed, and then changed in place."""
        return self.result is not None and not torch.equal(self.result, self.compute())

    def compute(self) -> torch.Tensor:
        tokens = plain(self.stored)
        if self.weight is None:
            return tokens
        with torch.no_grad(), torch.autocast("cpu", enabled=False):  # as when it was asked for
            return torch.nn.functional.linear(tokens, self.weight)


def _version_of(tensor: torch.Tensor | None) -> int:
    return 0 if tensor is None or tensor.is_inference() else tensor._version


class Assembly(Source):
    """New memory, and the views of projections that were copied into parts of it."""

    def __init__(self, shape: Sequence[int], dtype: torch.dtype) -> None:
        super().__init__(shape, dtype)
        self.parts: list[tuple[torch.Tensor, Expanded]] = []  # each with its place's outline

    def compute(self) -> torch.Tensor:
        self.result = torch.empty(self.shape, dtype=self.dtype, device=CPU)  # its parts ask for it
        for place, part in self.parts:
            viewed(self.result, place).copy_(part.computed())
        self.parts.clear()
        return self.result


class Expanded(Strided):
    """A view of a projection or of an assembly."""

    def follow(self, name: str, call: Call, args: Sequence[Any], named: dict[str, Any]) -> object:
        if name == "new_empty" and not named:
            return Expanded.of(Assembly(call(self.outline, *args[1:]).shape, self.dtype))
        if name == "copy_" and args[0] is self and isinstance(self.source, Assembly):
            part: Any = args[1] if len(args) == 2 else None
            if projection_of(part) is None or (part.shape, part.dtype) != (self.shape, self.dtype):
                return None
            self.source.parts.append((self.outline, part))
            part.source.copies.append(weakref.ref(self.source))
            return self
        return super().follow(name, call, args, named)


def projection_of(tensor: object) -> Projection | None:
    """That of which the tensor is a view, if it is not computed yet."""
    source = tensor.source if isinstance(tensor, Expanded) else None
    return source if isinstance(source, Projection) and source.result is None else None


def _weights_of(part: Expanded, tokens: TokenRange) -> torch.Tensor | None:
    """[head][dim][latent], if the part is [batch][head][token][dim] of those tokens' projection."""
    source = projection_of(part)
    if source is None or source.weight is None or not _is_by_token(part, source, tokens):
        return None
    (_, heads, _, dim), step = part.outline.shape, part.outline.stride(1)
    first, (row, column) = part.outline.storage_offset(), source.weight.stride()
    if first + (heads - 1) * step + dim > len(source.weight):
        return None
    shape, start = (heads, dim, source.weight.shape[1]), source.weight.storage_offset()
    return source.weight.as_strided(shape, (step * row, row, column), start + first * row)


def _is_rotary(part: Expanded, tokens: TokenRange) -> bool:
    """Whether it has the rotary part of those tokens in each head."""
    source = projection_of(part)
    if source is None or source.weight is not None or not _is_by_token(part, source, tokens):
        return False
    _, heads, _, dim = part.outline.shape
    return dim == source.shape[3] and (heads == 1 or part.outline.stride(1) == 0)


def _is_by_token(part: Expanded, source: Projection, tokens: TokenRange) -> bool:
    rows, _, length, width = source.shape
    if source.stored.tokens is not tokens or part.outline.shape[:3:2] != (rows, length):
        return False
    strides = length * width, part.outline.stride(1), width, 1
    return part.outline.numel() == 0 or part.has_strides(*strides)


@dataclass(frozen=True)
class Absorption:
    """Each head's key is `keys` times a token's latent, and then the token's rotary part."""

    tokens: TokenRange
    keys: torch.Tensor  # [head][dim][latent]
    values: torch.Tensor

    @classmethod
    def of(cls, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor) -> "Absorption | None":
        """None unless the model has made its keys and values in just that way."""
        if not (isinstance(key, Expanded) and isinstance(value, Expanded)):
            return None
        whole, projection, shape = key.source, projection_of(value), key.outline.shape
        if not isinstance(whole, Assembly) or len(whole.parts) != 2 or projection is None:
            return None
        if (
            shape != whole.shape
            or shape[:3] != value.outline.shape[:3]
            or query.dtype != whole.dtype
        ):
            return None
        if not key.outline.is_contiguous() or shape[1::2] != query.shape[1::2]:
            return None
        tokens = projection.stored.tokens
        (head, first), (tail, second) = sorted(whole.parts, key=lambda p: p[0].storage_offset())
        places = key.outline.tensor_split([head.shape[-1]], 3)
        if not all(map(_is_same_place, places, (head, tail))) or not _is_rotary(second, tokens):
            return None
        keys, values = _weights_of(first, tokens), _weights_of(value, tokens)
        if keys is None or values is None or tokens.tensors is not None:
            return None
        tokens.check_current()
        return cls(tokens, keys, values)

    def pays(self, queries: int, seen: int) -> bool:
        """Whether it takes fewer multiplications than expanding, if a query sees so many keys."""
        form, keys = self.tokens.layer.form, self.tokens.end - self.tokens.first
        width = self.keys.shape[1] + self.values.shape[1]
        mean = max(keys - queries // 2, 1)  # of the keys before a query
        absorbed = queries * (
            width * form.value_dim + min(seen, mean) * (form.key_dim + form.value_dim)
        )
        expanded = keys * width * form.value_dim
        expanded += queries * mean * (width + form.key_dim - form.value_dim)
        return absorbed <= expanded or self.tokens.layer.is_on_trial

    def attend(
        self, visible: Visibility, query: torch.Tensor, out: torch.Tensor, options: Options
    ) -> None:
        rows, heads, queries, dim = query.shape
        _, projected, rank = self.keys.shape
        by_head = query.transpose(0, 1).flatten(1, 2)
        absorbed = torch.bmm(by_head[..., :projected], self.keys)
        absorbed = torch.cat([absorbed, by_head[..., projected:]], 2)
        latents = query.new_empty(heads, rows * queries, rank)

        def by_row(tensor: torch.Tensor) -> torch.Tensor:
            return torch.unflatten(tensor, 1, (rows, queries)).transpose(0, 1)

        if options["scale"] is None:
            options = options | {"scale": dim**-0.5}
        attend_to_cache(self.tokens, visible, by_row(absorbed), by_row(latents), options)
        # With the weights on the right, torch would first transpose them, in bfloat16.
        out.copy_(by_row(torch.bmm(self.values, latents.mT).mT))


def _is_same_place(a: torch.Tensor, b: torch.Tensor) -> bool:
    return (a.shape, a.stride(), a.storage_offset()) == (b.shape, b.stride(), b.storage_offset())
