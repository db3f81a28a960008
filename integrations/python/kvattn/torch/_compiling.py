"""What torch.compile and torch.export follow in place of a call that uses no cache.

Its graph takes tensors and numbers in plain containers, so records become dicts. The graph's node
makes them again, and a backend then traces it as an operator.
"""

from collections.abc import Iterable
from dataclasses import fields
from typing import Any

import numpy as np
import torch

from .. import _core
from .._calls import RECORDS, Arguments
from .._tensors import has_tracing_mode
from ._operators import is_exporting, run

_FIELDS = {name: tuple(each.name for each in fields(kind)) for name, kind in RECORDS.items()}
# The options that the operators and their derivatives look up.
_DEFAULTS: dict[str, Arguments] = {
    "attend": dict.fromkeys(("out", "scale", "softcap", "alibi_slopes", "sinks", "bias"))
    | {"accept_coded_past": False},
    "merge": {"out": None},
}


def attend(cache: Any, batch: Any, queries: Any, options: Arguments) -> object:  # noqa: ANN401
    if isinstance(cache, _core._Cache) or not _gives_tensors(queries, options):
        return _core.attend(cache, batch, queries, **options)  # between two graphs
    plain = _plain_values({"cache": cache, "batch": batch, "queries": queries, **options})
    if _derivatives_read_integers(plain):
        return _core.attend(**_restored_values(plain))
    return _node("attend", plain)


def merge(parts: Iterable[Any], options: Arguments) -> object:
    parts = list(parts)
    if not parts or not _gives_tensors(parts[0][0], options):
        return _core.merge(parts, **options)
    return _node("merge", _plain_values({"parts": parts, **options}))


def _gives_tensors(model: object, options: Arguments) -> bool:
    out = options.get("out")
    return isinstance(model if out is None else out, torch.Tensor)


def _derivatives_read_integers(plain: Arguments) -> bool:
    """They loop over the requests in Python, which a graph cannot if tensors describe those."""
    if is_exporting() or not torch.is_grad_enabled():
        return False
    tensors = _tensors(plain)
    return any(each.requires_grad for each in tensors) and any(
        not each.is_floating_point() and each.dtype != torch.bool for each in tensors
    )


def _tensors(plain: object) -> list[torch.Tensor]:
    if isinstance(plain, dict):
        plain = list(plain.values())
    if isinstance(plain, list):
        return [tensor for each in plain for tensor in _tensors(each)]
    return [plain] if isinstance(plain, torch.Tensor) else []


def _plain_values(named: Arguments) -> Arguments:
    return {name: _plain(value) for name, value in named.items()}


def _plain(value: Any) -> Any:  # noqa: ANN401
    for name, kind in RECORDS.items():
        if isinstance(value, kind):
            return {name: {each: _plain(getattr(value, each)) for each in _FIELDS[name]}}
    if isinstance(value, np.ndarray) and torch.compiler.is_dynamo_compiling():
        return torch.as_tensor(value)
    if isinstance(value, (torch.Tensor, np.ndarray, str, int, float)) or not hasattr(
        value, "__iter__"
    ):
        return value
    return [_plain(each) for each in value]


def _restored(value: Any) -> Any:  # noqa: ANN401
    if isinstance(value, dict):
        ((name, named),) = value.items()
        return RECORDS[name](**_restored_values(named))
    return [_restored(each) for each in value] if isinstance(value, list) else value


def _restored_values(named: Arguments) -> Arguments:
    return {name: _restored(value) for name, value in named.items()}


@torch.compiler.allow_in_graph  # type: ignore[untyped-decorator]
def _node(name: str, plain: Arguments) -> object:
    arguments = _restored_values(plain)
    if has_tracing_mode():  # the extension module would make a constant of a dynamic `window`
        return run(name, _DEFAULTS[name] | arguments, True)
    return getattr(_core, name)(**arguments)
