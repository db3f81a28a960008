"""The calls that torch.compile keeps within its graph, as it can follow only Python functions."""

import sys
from typing import TYPE_CHECKING, Any

from . import _core

__all__ = ["attend", "merge"]


def _is_compiling() -> bool:
    return "torch._dynamo" in sys.modules and sys.modules["torch"].compiler.is_compiling()


def _attend(cache: Any, batch: Any, queries: Any, **options: Any) -> object:  # noqa: ANN401
    if _is_compiling():
        from .torch import _compiling

        return _compiling.attend(cache, batch, queries, options)
    return _core.attend(cache, batch, queries, **options)


def _merge(parts: Any, **options: Any) -> object:  # noqa: ANN401
    if _is_compiling():
        from .torch import _compiling

        return _compiling.merge(parts, options)
    return _core.merge(parts, **options)


def _described_as(native: object, function: object) -> object:
    for name in ("__name__", "__qualname__", "__doc__", "__nb_signature__"):
        setattr(function, name, getattr(native, name))
    return function


if TYPE_CHECKING:
    from ._core import attend, merge
else:
    attend = _described_as(_core.attend, _attend)
    merge = _described_as(_core.merge, _merge)
