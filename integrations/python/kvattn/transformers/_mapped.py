"""Keys and values that a sparse model changes token by token, such as to round them.

It does that to its whole cache in each step. Here it is done only to the tokens that it chooses.
"""

from collections.abc import Sequence
from typing import Any

import torch

from ._choice import Choice
from ._followed import Call, Followed
from ._lazy import CPU, plain
from ._sparse import Chosen
from ._stored import Stored, TokenRange

EACH = frozenset(
    {"abs", "add", "clamp", "copysign", "detach", "div", "float", "lt", "mul", "round", "sub"}
    | {"to", "where"}
)
ALONG = frozenset({"amax", "flatten", "unflatten"})  # from the axis that is their first argument on
CHUNK = 512  # tokens at a time, which bounds the memory of the steps between


class Mappable(Stored, Followed):
    """The keys or values of a sparse layer."""

    @property
    def sample(self) -> torch.Tensor:
        return torch.zeros(1, 1, 1, self.shape[3], dtype=self.dtype, device=CPU)

    def is_followed(self) -> bool:
        return True  # even once they are copied out, since they cannot be changed

    def follow(self, name: str, call: Call, args: Sequence[Any], named: dict[str, Any]) -> object:
        return Mapped.of(self.tokens, name, call, args, named)


class Mapped(Followed):
    """The result of a call, whose first axes are [batch][head][token]."""

    tokens: TokenRange
    step: tuple[Call, Sequence[Any], dict[str, Any]]
    sample: torch.Tensor  # the result for one token of one head
    base: "Mapped | Mappable | None"  # of which it is a view

    @classmethod
    def of(
        cls, tokens: TokenRange, name: str, call: Call, args: Sequence[Any], named: dict[str, Any]
    ) -> torch.Tensor | None:
        """None unless each token's result depends on that token alone."""
        if name not in EACH and name not in ALONG:
            return None
        inputs: list[Any] = [each for each in args if isinstance(each, torch.Tensor)]
        if any(isinstance(each, torch.Tensor) for each in named.values()) or not all(
            isinstance(each, Mapped | Mappable) and each.tokens is tokens and each.is_followed()
            for each in inputs
        ):
            return None
        first = inputs[0]
        if any(each.dim() != first.dim() for each in inputs):
            return None
        if name in ALONG and not (args[1:] and type(args[1]) is int and args[1] % first.dim() > 2):
            return None
        samples = [each.sample if isinstance(each, Mapped | Mappable) else each for each in args]
        sample = call(*samples, **named)
        if sample is samples[0]:
            return first  # type: ignore[no-any-return]
        if not isinstance(sample, torch.Tensor) or not sample.is_cpu:
            return None
        mapped = cls.blank((*first.shape[:3], *sample.shape[3:]), sample.dtype)
        mapped.tokens, mapped.step, mapped.sample = tokens, (call, args, named), sample
        is_view = first is args[0] and sample.data_ptr() == samples[0].data_ptr()
        mapped.base = first if is_view else None
        return mapped

    def is_followed(self) -> bool:
        return self.result is None and (self.base is None or self.base.is_followed())

    def follow(self, name: str, call: Call, args: Sequence[Any], named: dict[str, Any]) -> object:
        return Mapped.of(self.tokens, name, call, args, named)

    def to(self, *args: Any, **kwargs: Any) -> torch.Tensor:  # noqa: ANN401
        return torch.Tensor.to(self, *args, **kwargs)

    def check_writable(self) -> None:
        if self.base is not None:
            self.base.check_writable()

    def compute(self) -> torch.Tensor:
        call, args, named = self.step
        if self.base is not None:
            return call(plain(self.base), *args[1:], **named)  # type: ignore[no-any-return]
        rows, _, length = self.shape[:3]
        return self.at(torch.arange(length, device=CPU).expand(rows, -1))

    def at(self, positions: torch.Tensor) -> torch.Tensor:
        """The result for the tokens at those [batch][position]."""
        rows = torch.arange(len(positions), device=CPU)[:, None]
        chunks = torch.split(positions, CHUNK, 1)
        return torch.cat([_evaluated(self, (rows, each), {}) for each in chunks], 2)


def _evaluated(value: object, at: tuple[torch.Tensor, torch.Tensor], known: dict[int, Any]) -> Any:  # noqa: ANN401
    """It starts from the cache, as the model may have changed a result that it has computed."""
    if id(value) not in known:
        if isinstance(value, Mappable):
            known[id(value)] = plain(value).transpose(1, 2)[at].transpose(1, 2)
        elif isinstance(value, Mapped):
            call, args, named = value.step
            known[id(value)] = call(*(_evaluated(each, at, known) for each in args), **named)
    return known.get(id(value), value)


def only_chosen(
    key: Mapped, value: torch.Tensor, mask: Chosen
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """The keys and values of each query in turn and a mask for them, if those are fewer."""
    entries, (rows, _, queries, keys) = mask.choice.entries, mask.shape
    if not (isinstance(value, Mapped) and key.is_followed() and value.is_followed()):
        return key, value, mask
    is_simple = mask.under is None and mask.result is None and mask.choice.lists == 1
    if not is_simple or queries * mask.choice.keys >= keys:
        return key, value, mask
    if any(each.dim() != 4 or each.shape[:3:2] != (rows, keys) for each in (key, value)):
        return key, value, mask
    positions = entries.flatten(1).clamp_min(0)
    places = torch.arange(positions.shape[1], device=CPU).view(queries, -1).where(entries >= 0, -1)
    own = Chosen.of(places, Choice(places), (rows, 1, queries, positions.shape[1]), mask.dtype)
    return key.at(positions), value.at(positions), own
