"""kvattn for torch: the custom operators through which it traces and differentiates calls.

A call imports this package when it needs it. Import it yourself before you load a saved graph.
"""

from ._operators import run as _run  # noqa: F401 (the extension module calls it)

__all__: list[str] = []
