"""All that a model's keys may depend on, apart from its inputs: its tensors and its attributes."""

import collections
import enum
import functools
import hashlib
import types
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from .. import _core
from ._identity import number_of

DEPTH = 4  # of objects within objects that are no modules, beyond which only identity counts
PLAIN = frozenset({type(None), bool, int, float, complex, str, bytes, torch.dtype, torch.device})
OPAQUE = (type, enum.Enum, types.ModuleType, types.BuiltinFunctionType, types.CodeType)
COLLECTIONS = (list, tuple, set, frozenset, collections.deque)
# torch's own bookkeeping, and what only `generate` reads.
IGNORED = {*vars(torch.nn.Module()), "generation_config", "_is_hf_initialized"}
IGNORED -= {"training", "_parameters", "_buffers", "_modules"}
# A rotary embedding that depends on the length sets these anew in each pass.
OF_LENGTH = ("inv_freq", "max_seq_len_cached", "attention_scaling")


class Snapshot:
    """It keeps what it has seen alive, so that no other object can take an address of those."""

    def __init__(self, model: torch.nn.Module) -> None:
        self.modules: list[torch.nn.Module] = []
        self.tensors: list[torch.Tensor] = []
        self.obstacle: str | None = None  # why a change might go unnoticed
        self._words: list[object] = []
        self._classes: set[type] = {torch.nn.Module, object}  # those that need no more words
        self._seen: dict[int, tuple[int, object]] = {}
        self._add(model, DEPTH)
        self._versions = [(id(each), _version(each)) for each in self.tensors]

    @functools.cached_property
    def text(self) -> str:
        """All but the contents of the tensors."""
        return repr(self._words)

    def looks_like(self, later: "Snapshot") -> bool:
        """A quick comparison, which reads no tensor and so misses changes through `.data`."""
        return self._versions == later._versions and self.text == later.text

    def digest(self, *more: object) -> int:
        """A signed 64-bit hash. The first call reads every byte of every tensor."""
        text = f"{self.text} {self._checksum} {more}".encode(errors="backslashreplace")
        return int.from_bytes(hashlib.blake2b(text, digest_size=8).digest(), signed=True)

    @functools.cached_property
    def _checksum(self) -> int:
        return _core._checksum(map(_bytes_of, self.tensors))

    def _add(self, value: Any, depth: int) -> None:  # noqa: ANN401
        kind, words = type(value), self._words
        if kind in PLAIN:
            return words.append(value)
        if kind in (list, tuple, dict) and not value:
            return words.append(())
        if (seen := self._seen.get(id(value))) is not None:
            return words.append((seen[0],))
        self._seen[id(value)] = len(words), value
        words.append(number_of(kind))
        if isinstance(value, torch.nn.Module):
            self._add_module(value)
        elif isinstance(value, torch.Tensor):
            self._add_tensor(value, depth)
        elif isinstance(value, dict):
            self._add_items(value, depth)
        elif isinstance(value, COLLECTIONS):
            self._add_items(dict(enumerate(list(value))), depth)
        elif isinstance(value, np.ndarray | np.generic):
            words.append((value.dtype.str, value.shape, hashlib.blake2b(value.tobytes()).digest()))
        elif depth > 0 and (parts := _parts_of(value)) is not None:
            self._add_items(parts, depth - 1)
        elif (number := number_of(value)) is not None:
            words.append(number)
        elif (parts := _parts_of(value)) is not None:
            self._add_items(parts, 0)
        else:  # such as a slice, which may have the address of an earlier one
            words.append((id(value), repr(value)))

    def _add_items(self, items: Mapping[Any, object], depth: int) -> None:
        pairs = list(items.items())  # at once, as another thread may add some
        self._words.append(len(pairs))
        for name, value in pairs:
            self._add(name, depth)
            self._add(value, depth)

    def _add_module(self, module: torch.nn.Module) -> None:
        self.modules.append(module)
        for kind in type(module).__mro__:
            if kind not in self._classes:
                self._classes.add(kind)
                self._add_items({k: v for k, v in vars(kind).copy().items() if k[0] != "_"}, 0)
        own = {name: value for name, value in vars(module).copy().items() if name not in IGNORED}
        if any(each in str(own.get("rope_type")) for each in ("dynamic", "longrope")):
            own |= own.pop("_buffers")
            own = {k: v for k, v in own.items() if "original" in k or not k.endswith(OF_LENGTH)}
        self._add_items(own, DEPTH)

    def _add_tensor(self, tensor: torch.Tensor, depth: int) -> None:
        self._words.append((tuple(tensor.shape), tensor.dtype))
        if hasattr(tensor, "__tensor_flatten__"):  # a subclass, such as a quantized weight
            names, settings = tensor.__tensor_flatten__()
            self._add([[getattr(tensor, name) for name in names], settings], depth)
        elif tensor.is_cpu and tensor.layout == torch.strided and _has_memory(tensor):
            self.tensors.append(tensor)
            self._words.append(tensor.stride())
            if type(tensor) not in (torch.Tensor, torch.nn.Parameter):  # it may have scales
                self._add(vars(tensor), depth)
        else:
            self.obstacle = "the model has a tensor that is not in plain memory of the CPU"


def _parts_of(value: object) -> Mapping[str, object] | None:
    if isinstance(value, OPAQUE):
        return None
    if isinstance(value, types.MethodType):
        return {"function": value.__func__, "self": value.__self__}
    if isinstance(value, functools.partial):
        return {"function": value.func, "args": value.args, "keywords": value.keywords}
    if isinstance(value, types.FunctionType):
        defaults = value.__defaults__, value.__kwdefaults__
        return {"code": value.__code__, "defaults": defaults, "cells": value.__closure__}
    if isinstance(value, types.CellType):
        try:
            return {"contents": value.cell_contents}
        except ValueError:  # it is empty
            return {}
    state: Any = object.__getstate__(value)  # its `__dict__`, or a pair of that and its slots
    return (state[0] or {}) | state[1] if isinstance(state, tuple) else state or None


def _has_memory(tensor: torch.Tensor) -> bool:
    return not torch._C._dispatch_keys(tensor).has(torch._C.DispatchKey.Python)


def _version(tensor: torch.Tensor) -> int:
    return 0 if tensor.is_inference() else tensor._version


def _bytes_of(tensor: torch.Tensor) -> torch.Tensor:
    """In the order of their addresses, so that a transposed weight is not copied."""
    tensor = tensor.dequantize() if tensor.is_quantized else tensor.detach()
    if not tensor.is_contiguous():
        tensor = tensor.permute(sorted(range(tensor.dim()), key=tensor.stride, reverse=True))
    flat = tensor.resolve_conj().resolve_neg().contiguous()
    return flat.as_strided((flat.numel(),), (1,)).view(torch.uint8)
