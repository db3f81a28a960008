"""An indexer's scores, without its [query][head][key] array.

The model multiplies its queries with a stream's keys, scales that, takes the relu, and sums over
the heads with weights. All but the sum stays lazy, and that is one call of `score_keys`.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from .. import Request, score_keys
from ._followed import Call, Followed, Strided, is_constant
from ._joined import Joined
from ._lazy import CPU
from ._streams import StreamPart

F32 = torch.float32


class StreamView(Strided):
    """What a layer hands to a model for one of its streams."""

    source: StreamPart

    def follow(self, name: str, call: Call, args: Sequence[Any], named: dict[str, Any]) -> object:
        part, (rows, length, dim) = self.source, self.source.shape
        if name == "float" and not named and self.dtype != F32:
            if self.numel() != rows * length * dim or 0 in self.stride():
                return None
            return self.of(StreamPart(part.stream, length, F32), self.outline)
        if name == "float" and not named:
            return self
        if name == "matmul" and not named and args[1] is self and self.dtype == F32:
            queries = args[0]
            if self.shape != (rows, 1, dim, length) or not self.has_strides(
                length * dim, 0, 1, dim
            ):
                return None
            if (
                not is_constant(queries, F32)
                or queries.dim() != 4
                or 0 in (length, queries.numel())
            ):
                return None
            if queries.shape[::3] == (rows, dim):
                return Products.of(Scoring(part, queries.clone()))
        if (
            name == "cat"
            and len(args[0]) == 2
            and args[0][1] is self
            and not part.stream.form.is_index
        ):
            axis = (*args[1:], *named.values())
            if self.shape == (rows, 1, length, dim) and self.has_strides(length * dim, 0, dim, 1):
                return Joined.of(args[0][0], part) if axis in ((2,), (-2,)) else None
        return super().follow(name, call, args, named)


@dataclass(frozen=True, eq=False)
class Scoring:
    """weights * relu(scale * query . key), as [batch][query][head][key]."""

    keys: StreamPart
    queries: torch.Tensor  # [batch][query][head][dim]
    scale: float = 1.0
    relu: bool = False
    weights: torch.Tensor | None = None  # [batch][query][head]

    def times(self, factor: object) -> "Scoring | None":
        """By a number, or by a tensor that is the same for all keys."""
        shape = self.queries.shape[:3]
        if isinstance(factor, int | float):
            if self.weights is None and not self.relu and 0 < factor <= 1:
                return replace(self, scale=self.scale * factor)
            factor = torch.full((1, 1, 1, 1), factor, dtype=F32, device=CPU)
        if not isinstance(factor, torch.Tensor) or not is_constant(factor, F32):
            return None
        if factor.dim() != 4 or any(
            n not in (1, m) for n, m in zip(factor.shape, (*shape, 1), strict=True)
        ):
            return None
        weights = factor[..., 0].expand(shape)
        return replace(self, weights=weights * (1 if self.weights is None else self.weights))

    def summed(self) -> torch.Tensor:
        """Over the heads."""
        rows, queries, _, _ = self.queries.shape
        scores = torch.empty(rows, 1, queries, self.keys.length, dtype=F32, device=CPU)
        ends, (source, sequences) = self.keys.ends(), self.keys.stream.place()
        score_keys(
            source,
            [Request(each, end_key=end) for each, end in zip(sequences, ends, strict=True)],
            self.queries.transpose(1, 2),
            None if self.weights is None else self.weights.transpose(1, 2),
            out=scores,
            scale=self.scale,
            causal=False,
            relu=self.relu,
        )
        for row, end in enumerate(ends):
            if end < self.keys.length:
                scores[row, :, :, end:] = 0
        return scores[:, 0]

    def apart(self) -> torch.Tensor:
        """Each head becomes a query of its own."""
        weights = None if self.weights is None else self.weights.flatten(1)[:, :, None]
        each = replace(self, queries=self.queries.flatten(1, 2)[:, :, None], weights=weights)
        return torch.unflatten(each.summed(), 1, self.queries.shape[1:3])


class Products(Followed):
    scoring: Scoring

    @classmethod
    def of(cls, scoring: Scoring) -> "Products":
        products = cls.blank((*scoring.queries.shape[:3], scoring.keys.length), F32)
        products.scoring = scoring
        return products

    def compute(self) -> torch.Tensor:
        return self.scoring.apart()

    def follow(self, name: str, call: Call, args: Sequence[Any], named: dict[str, Any]) -> object:
        scoring, others = self.scoring, [each for each in args if each is not self]
        if name in ("mul", "__mul__", "__rmul__") and len(others) == 1 and not named:
            return (result := scoring.times(others[0])) and self.of(result)
        if name == "relu" and scoring.weights is None and not any((*others, *named.values())):
            return self.of(replace(scoring, relu=True))
        if name == "sum" and named.keys() <= {"dim"} and [*others, *named.values()] in ([2], [-2]):
            return scoring.summed()
        if name == "matmul" and not named and args[0] is not self:
            if args[0].shape == (*self.shape[:2], 1, self.shape[2]):
                return (result := scoring.times(args[0].mT)) and result.summed()[:, :, None]
        return None
