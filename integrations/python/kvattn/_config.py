"""A cache's formats and layouts. The C++ library checks and resolves them, as text."""

from dataclasses import asdict, dataclass

from . import _core
from ._errors import ArgumentError

Setting = str | int | bool


def _parse(text: str) -> dict[str, Setting]:
    """Each setting of a configuration, in its usual spelling."""
    pairs = (each.split("=") for each in _core._config_text(text).split("; ") if each)
    flags: dict[str, Setting] = {"true": True, "false": False}
    return {name: int(word) if word.isdecimal() else flags.get(word, word) for name, word in pairs}


@dataclass(frozen=True, kw_only=True, repr=False)
class CacheConfig:
    """The formats and layouts of a cache. Whatever takes one also takes its text, `str(config)`.

    A precision is f32, f16 (the default), bf16, u8, s8, u4, s4, compact4 or compact3. A group size
    is a divisor of the head size, "head" or, for keys, "channel". A layout is "tiled" (the default)
    or an order such as "0,2,1,3". The `key_` and `value_` settings override the `kv_` ones. With
    `no_values`, a cache holds only keys, for `select_keys`.
    """

    kv_cache_precision: str | None = None
    key_cache_precision: str | None = None
    value_cache_precision: str | None = None
    key_cache_group_size: int | str | None = None
    value_cache_group_size: int | str | None = None
    kv_cache_layout: str | None = None
    key_cache_layout: str | None = None
    value_cache_layout: str | None = None
    values_shared_with_keys: bool | None = None
    no_values: bool | None = None

    def __post_init__(self) -> None:
        for name, value in self._settings().items():
            if set(str(value)) & set("=:;#\r\n"):
                raise ArgumentError(f"kvattn: {name} is {value!r}; it must be a single value")
            object.__setattr__(self, name, _parse(f"{name}={value}")[name])

    @classmethod
    def parse(cls, text: str) -> "CacheConfig":
        """From settings such as "kv_cache_precision=u8; key_cache_group_size=16"."""
        return cls(**_parse(text))  # type: ignore[arg-type]

    def resolve(
        self,
        *,
        heads: int,
        key_dim: int,
        value_dim: int | None = None,
        defaults: "CacheConfig | str | None" = None,
    ) -> "CacheConfig":
        """What a cache of that shape gets. These settings override a model's `defaults`."""
        return self.parse(_core._resolve_config(self, defaults, heads, key_dim, value_dim))

    def __str__(self) -> str:
        return "; ".join(f"{name}={value}".lower() for name, value in self._settings().items())

    def __repr__(self) -> str:
        settings = ", ".join(f"{name}={value!r}" for name, value in self._settings().items())
        return f"CacheConfig({settings})"

    def _settings(self) -> dict[str, Setting]:
        return {name: value for name, value in asdict(self).items() if value is not None}
