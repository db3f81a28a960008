"""Makes the cache for a model."""

from collections.abc import Sequence
from numbers import Real

from transformers import PreTrainedModel

from .. import ArgumentError, CacheConfig
from ._cache import Cache, Configs, PairOfCaches
from ._hooks import follow
from ._trade import Arithmetic, Trade, parse_arithmetic

Config = CacheConfig | str | None | Sequence[CacheConfig | str | None]


def make_cache(
    model: PreTrainedModel,
    config: Config = None,
    *,
    sample_below: float = 0.0,
    arithmetic: Arithmetic | None = None,
) -> Cache | PairOfCaches:
    """An empty cache for `model.generate(..., cache=)`, or for the model's forward pass.

    Each layer has its own shape and window, and grows as needed. `config` chooses formats and
    layouts, as in "u8", or is a list with one for each of the decoder's layers. By default, keys
    and values keep the model's type. Attention to this cache has that `sample_below` and
    `arithmetic`, as `attend` takes them. The default arithmetic is that of the model's attention.
    Both hold for the life of the cache and its copies, and only where attention reads it in place.

    A call that is given the cache uses it, even if the model has `use_cache=False`. An
    encoder-decoder model's cache is emptied at the start of each `generate`, and cannot be saved.
    """
    if not hasattr(model, "config"):
        raise ArgumentError(f"kvattn: model is a {type(model).__name__}; it must be a model")
    configs, share = parse_configs(config), parse_share(sample_below)
    trade = Trade(share, None if arithmetic is None else parse_arithmetic(arithmetic))
    follow(model)
    cache = Cache(config=model.config)._take_over(model, configs, is_cross=False, trade=trade)
    if model.config.is_encoder_decoder:
        return PairOfCaches(cache, Cache(config=model.config))
    return cache


def parse_configs(config: Config) -> Configs:
    return tuple(map(_parse, config)) if isinstance(config, list | tuple) else _parse(config)


def parse_share(share: object) -> float:
    if share is True or not isinstance(share, Real) or not 0 <= float(share) <= 1:
        raise ArgumentError(f"kvattn: sample_below is {share!r}; it must be a number from 0 to 1")
    return float(share)


def _parse(config: object) -> CacheConfig:
    if not isinstance(config, CacheConfig):
        config = CacheConfig() if config is None else CacheConfig.parse(config)  # type: ignore[arg-type]
    if config.values_shared_with_keys:
        raise ArgumentError(
            "kvattn: transformers stores its values; leave out values_shared_with_keys"
        )
    return config
