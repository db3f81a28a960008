"""Makes the cache for a model."""

from transformers import PreTrainedModel

from .. import ArgumentError, CacheConfig
from ._cache import Cache, PairOfCaches
from ._hooks import follow


def make_cache(
    model: PreTrainedModel, config: CacheConfig | str | None = None
) -> Cache | PairOfCaches:
    """An empty cache for `model.generate(..., cache=)`, or for the model's forward pass.

    Each layer has its own shape and window, and grows as needed. `config` chooses formats and
    layouts, as in "kv_cache_precision=u8"; by default, keys and values keep the model's type.
    """
    if not hasattr(model, "config"):
        raise ArgumentError(f"kvattn: model is a {type(model).__name__}; it must be a model")
    if not isinstance(config, CacheConfig):
        config = CacheConfig() if config is None else CacheConfig.parse(config)
    if config.values_shared_with_keys:
        raise ArgumentError(
            "kvattn: transformers stores its values; leave out values_shared_with_keys"
        )
    follow(model)
    cache = Cache(config=model.config)._take_over(model, config, is_cross=False)
    if model.config.is_encoder_decoder:
        return PairOfCaches(cache, Cache(config=model.config))
    return cache
