"""What a cache layer hands to a model as its keys and values."""

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Self

import torch

from .. import ArgumentError
from ._lazy import LazyTensor
from ._warning import warn_of_fallback

if TYPE_CHECKING:
    from ._layer import Layer

READ_ONLY = "kvattn: a cache's keys and values cannot be replaced, or changed in place"
COPIED_OUT = (
    "the cache is copied out in each step, because the model works on its keys and values itself, "
    "or does not use attn_implementation='kvattn' for them"
)
STALE = (
    "kvattn: these keys and values were taken from a cache that has since been cropped, reordered "
    "or reset; clone() them before that"
)


@dataclass(slots=True)
class TokenRange:
    """Some of a layer's positions, which are valid until its tokens are overwritten or moved."""

    layer: "Layer"
    first: int
    end: int
    edits: int  # `layer.edits` when the range was made
    is_for_model: bool  # and not for a user, who has asked for a copy
    warns_if_read: bool = True
    tensors: tuple[torch.Tensor, torch.Tensor] | None = None

    @property
    def deferred(self) -> int:
        """How many of them the layer has yet to append, if they include all such."""
        count = self.layer.deferred
        return count if self.end == self.layer.length and count <= self.end - self.first else 0

    def check_current(self) -> None:
        if self.edits != self.layer.edits:
            raise ArgumentError(STALE)

    def read(self) -> tuple[torch.Tensor, torch.Tensor]:
        if self.tensors is None:
            self.check_current()
            if self.is_for_model and self.warns_if_read:
                warn_of_fallback(COPIED_OUT)
            stored = self.layer.read(range(self.layer.rows), self.first, self.end)
            self.tensors = self.layer.form.as_given(*stored)
            self.layer.append_for_reader()
        return self.tensors


class Stored(LazyTensor):
    """Keys or values, as [batch][head][token][dim]. Our attention reads them in the cache."""

    tokens: TokenRange
    is_keys: bool

    @classmethod
    def of(cls, tokens: TokenRange, is_keys: bool) -> Self:
        layer, form = tokens.layer, tokens.layer.form
        dim = form.key_dim if is_keys else form.value_dim
        if form.is_latent:
            dim = form.value_dim if is_keys else form.key_dim - form.value_dim
        shape = layer.rows, form.heads, tokens.end - tokens.first, dim
        stored = cls.blank(shape, layer.dtype)
        stored.tokens, stored.is_keys = tokens, is_keys
        return stored

    def compute(self) -> torch.Tensor:
        return self.tokens.read()[0 if self.is_keys else 1]

    def check_writable(self) -> None:
        raise ArgumentError(READ_ONLY)

    def sliced(self, axis: int, first: int, end: int) -> "Stored | None":
        tokens = self.tokens
        tokens.check_current()
        if axis == 2:
            tokens = replace(tokens, first=tokens.first + first, end=tokens.first + end)
        elif end - first != self.shape[axis]:
            return None
        return self.of(tokens, self.is_keys)

    def has_lazy_views(self) -> bool:
        return self.tokens.is_for_model and self.tokens.tensors is None


def stored_tokens(key: torch.Tensor, value: torch.Tensor) -> TokenRange | None:
    """The tokens of a cache, if these are its keys and values and have not been copied out."""
    if not (isinstance(key, Stored) and isinstance(value, Stored)):
        return None
    if not key.is_keys or (value.is_keys and not value.tokens.layer.values_are_keys):
        return None
    ours, theirs = key.tokens, value.tokens
    if (ours.layer, ours.first, ours.end) != (theirs.layer, theirs.first, theirs.end):
        return None
    if ours.tensors is not None or ours.layer.form.is_latent:
        return None
    ours.check_current()
    return ours
