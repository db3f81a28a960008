"""kvattn as the attention and the cache of Hugging Face transformers.

Importing this module registers `attn_implementation="kvattn"`:

    model = AutoModelForCausalLM.from_pretrained(name, attn_implementation="kvattn")
    model.generate(**inputs, cache=make_cache(model, "kv_cache_precision=u8"))
"""

from transformers import AttentionInterface, AttentionMaskInterface

from ._attention import attention
from ._cache import Cache, make_cache
from ._masks import make_mask
from ._warning import FallbackWarning

__all__ = ["Cache", "FallbackWarning", "make_cache"]

AttentionInterface.register("kvattn", attention)
AttentionMaskInterface.register("kvattn", make_mask)
