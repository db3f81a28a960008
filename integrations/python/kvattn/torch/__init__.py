"""kvattn as torch's attention: a function in place of torch's, and a context that routes to it.

The package also defines the operators through which torch traces and differentiates kvattn's
calls. Import it before you load a saved graph.
"""

from ._operators import run as _run  # noqa: F401 (the extension module calls it)
from ._routing import route_sdpa
from ._sdpa import scaled_dot_product_attention

__all__ = ["route_sdpa", "scaled_dot_product_attention"]
