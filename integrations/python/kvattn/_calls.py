"""A call as an operator of torch takes it: JSON text, and the tensors and sizes that it numbers."""

import json
import secrets
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, fields
from typing import Any
from weakref import WeakKeyDictionary, WeakValueDictionary

import numpy as np
import torch

from . import _core
from ._arguments import Batch, PagedView, Request, Selection, View, Weights
from ._errors import ArgumentError

Arguments = dict[str, Any]

RECORDS = {kind.__name__: kind for kind in (Batch, PagedView, Request, Selection, View, Weights)}
WRITTEN = ("out", "lse")  # the arguments and fields whose tensors a call writes

# The names are random, so that a graph from another process finds no cache by chance.
_cache_names: WeakKeyDictionary[_core._Cache, str] = WeakKeyDictionary()
_caches: WeakValueDictionary[str, _core._Cache] = WeakValueDictionary()


@dataclass
class PackedCall:
    """A call's tensors are `inputs` or `outs`. NumPy arrays among the inputs become constants.

    `sizes` are the integers that differ between the runs of a graph with dynamic shapes.
    """

    text: str = ""
    inputs: list[torch.Tensor] = field(default_factory=list)
    outs: list[torch.Tensor] = field(default_factory=list)
    sizes: list[torch.SymInt] = field(default_factory=list)
    uses_cache: bool = False

    def encode(self, name: str, value: object, is_written: bool = False) -> object:
        is_written |= name in WRITTEN
        if isinstance(value, torch.SymInt):
            self.sizes.append(value)
            return {"sizes": len(self.sizes) - 1}
        if isinstance(value, torch.SymFloat | torch.SymBool | np.generic):
            value = _plain_number(value)
        if value is None or isinstance(value, int | float | str):
            return value
        if hasattr(value, "__dlpack__"):
            tensors = self.outs if is_written else self.inputs
            tensors.append(_as_torch(name, value, is_written))
            return {"outs" if is_written else "inputs": len(tensors) - 1}
        if isinstance(value, _core._Cache):
            self.uses_cache = True
            cache_name = _cache_names.setdefault(value, secrets.token_hex(8))
            _caches[cache_name] = value
            return {"cache": cache_name}
        for kind_name, kind in RECORDS.items():
            if isinstance(value, kind):
                names = [each.name for each in fields(kind)]
                return {kind_name: [[n, self.encode(n, getattr(value, n))] for n in names]}
        if isinstance(value, Iterable):
            return [self.encode(name, each, is_written) for each in value]
        raise ArgumentError(f"kvattn: {name} has a {type(value).__name__}, which no call takes")


def pack(name: str, arguments: Arguments) -> PackedCall:
    call = PackedCall()
    call.text = json.dumps([name, [[n, call.encode(n, value)] for n, value in arguments.items()]])
    return call


def unpack(
    text: str,
    inputs: Sequence[torch.Tensor],
    outs: Sequence[torch.Tensor],
    sizes: Sequence[int | torch.SymInt],
) -> tuple[str, Arguments]:
    numbered: dict[str, Sequence[object]] = {"inputs": inputs, "outs": outs, "sizes": sizes}

    def decode(entry: dict[str, Any]) -> object:
        ((kind, value),) = entry.items()
        if kind in RECORDS:
            return RECORDS[kind](**dict(value))
        if kind in numbered:
            return numbered[kind][value]
        if (cache := _caches.get(value)) is None:
            raise ArgumentError(
                "kvattn: this graph was traced with a cache that does not exist any more, or in "
                "another process; keep the cache for as long as the graph"
            )
        return cache

    name, arguments = json.loads(text, object_hook=decode)
    return name, dict(arguments)


def run_unwatched(name: str, arguments: Arguments) -> object:
    """Runs a function of the extension module, or a method of the argument `self`."""
    others = dict(arguments)
    return _core._call_unwatched(getattr(others.pop("self", _core), name), others)


def _plain_number(number: torch.SymFloat | torch.SymBool | np.generic) -> object:
    if isinstance(number, np.generic):
        return number.item()
    return bool(number) if isinstance(number, torch.SymBool) else float(number)


def _as_torch(name: str, tensor: object, is_written: bool) -> torch.Tensor:
    if isinstance(tensor, torch.Tensor):
        return tensor
    if is_written:
        raise ArgumentError(
            f"kvattn: {name} is a {type(tensor).__name__}; torch can trace or differentiate a call "
            "only if it writes to torch tensors"
        )
    return torch.from_numpy(np.array(tensor, order="C"))
