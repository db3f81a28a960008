"""kvattn as the attention and the cache of Hugging Face transformers.

Importing this module registers `attn_implementation="kvattn"`:

    model = AutoModelForCausalLM.from_pretrained(name, attn_implementation="kvattn")
    model.generate(**inputs, cache=make_cache(model, "kv_cache_precision=u8"))
"""

from . import _attention, _hooks
from ._cache import Cache
from ._make import make_cache
from ._warning import FallbackWarning

__all__ = ["Cache", "FallbackWarning", "make_cache"]

_attention.register()
_hooks.follow_generate()
