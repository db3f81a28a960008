"""The settings that trade accuracy for speed. A cache has them, or the name of an attention."""

from dataclasses import dataclass
from typing import Literal

from transformers import PreTrainedConfig

from .. import ArgumentError

Arithmetic = Literal["fast", "relaxed"]
NAMES: dict[Arithmetic, str] = {"fast": "kvattn", "relaxed": "kvattn_relaxed"}


@dataclass(frozen=True)
class Trade:
    """The options for attention to a cache. They hold for life, as later keys depend on them."""

    sample_below: float = 0.0
    arithmetic: Arithmetic | None = None  # None leaves it to the name of the model's attention

    def options(self) -> dict[str, object]:
        return {name: value for name, value in vars(self).items() if value}


def parse_arithmetic(arithmetic: object) -> Arithmetic:
    for known in NAMES:
        if isinstance(arithmetic, str) and arithmetic == known:
            return known
    raise ArgumentError(f"kvattn: arithmetic is {arithmetic!r}; it must be 'fast' or 'relaxed'")


def is_ours(config: PreTrainedConfig) -> bool:
    return config._attn_implementation in NAMES.values()


def is_relaxed(config: PreTrainedConfig) -> bool:
    """Whether any part of a model is. An image's encoder, say, changes the text's keys too."""
    parts = (getattr(config, name, None) for name in config.sub_configs)
    return config._attn_implementation == NAMES["relaxed"] or any(
        is_relaxed(part) for part in parts if isinstance(part, PreTrainedConfig)
    )
