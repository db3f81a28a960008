"""kvattn as the attention and the cache of Hugging Face transformers.

    enable(model, "u8")
    model.generate(**inputs)  # computes only what follows a prefix of an earlier call

Importing this module also registers `attn_implementation="kvattn"`, for any model, and
"kvattn_relaxed", which has `relaxed` arithmetic.
"""

from . import _attention, _batching, _enable, _hooks, _sparse
from ._cache import Cache
from ._enable import disable, enable, usage
from ._make import make_cache
from ._prefixes import Usage
from ._warning import FallbackWarning

__all__ = ["Cache", "FallbackWarning", "Usage", "disable", "enable", "make_cache", "usage"]

_attention.register()
_sparse.follow_masks()
_hooks.follow_generate()
_enable.follow_generate()
_batching.follow_batching()
