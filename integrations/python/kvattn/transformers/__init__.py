"""kvattn as the attention and the cache of Hugging Face transformers.

    enable(model, "u8")
    model.generate(**inputs)  # computes only what follows a prefix of an earlier call

Importing this module also registers `attn_implementation="kvattn"`, for any model, and
"kvattn_relaxed", which has `relaxed` arithmetic.

transformers tells a cache nothing but keys and values, so some of its functions are wrapped. The
import wraps `generate` and the method that makes its cache, `build_attention_mask_from_topk`,
`create_compression_mask`, and three methods of continuous batching. `enable` and `make_cache` wrap
the `forward` and `prepare_inputs_for_generation` of the model's classes. The calls of other models
pass straight through.
"""

# A map of the modules. "Stock" is transformers without kvattn, and a "row" is one text of a batch.
#
# Attention
#   _attention      the function that transformers calls for each layer; start here
#   _reading        its calls of the library, on arrays or on a cache
#   _fallback       when the model's eager attention takes over; _warning has the warning
#   _masks          stock's masks as rules; _visibility turns rules into options and requests
#   _packing        texts that lie end to end; _packed_masks finds them in a call's arguments
#   _batching       continuous batching, on stock's own pages
#   _trade          `arithmetic` and `sample_below`
#   _tracing        whether torch is tracing or differentiating
# The cache
#   _make           `make_cache`
#   _cache          all layers; _layer is one, and _rows has its tokens, without their _padding
#   _hooks          wrappers of a model's methods, which make each forward pass one of the _steps
#   _history        the ids that a cache was filled from
#   _prompts        prompt files, with a _fingerprint of the model
# Tensors that are not computed, so that attention can read the cache in place
#   _lazy           their base; those in _followed stay lazy through operations that they know
#   _stored         a layer's keys and values, as the model gets them
#   _latent         MLA's projection of them
# Sparse models
#   _compressed     a layer with _streams: index keys, or compressed tokens
#   _scores         the indexer's scores
#   _sparse         how the model's _choice of keys reaches attention
#   _joined         a layer's tokens, followed by its compressed ones
#   _mapped         keys that the model changes token by token
# Prefixes between calls
#   _enable         `enable`, `disable` and `usage`
#   _prefixes       what an enabled model keeps: a _store, which has the ModelCache
#   _loan           one `generate` on that ModelCache, whose sequences are _lent to a cache's layers
#   _passes         whether a forward pass can reuse a prefix; _resuming finds each row's
#   _states         recurrent states, as bytes
#   _snapshot       notices changes to the model, with _identity; _watching does so for its hooks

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
