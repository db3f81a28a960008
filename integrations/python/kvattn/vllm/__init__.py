"""kvattn as vLLM's CPU attention. Set KVATTN_VLLM to a cache's format, and start vLLM as usual.

vLLM loads this package by itself; a program has nothing to call here.

Where attention is not causal, ALiBi penalizes the distance to later keys too.
"""

import importlib
import logging
from dataclasses import replace

import torch

from .._config import CacheConfig
from .._errors import ArgumentError
from ._release import check_hooks

log = logging.getLogger("vllm.kvattn")  # vLLM prints what lies under its own name

_config: CacheConfig | None = None
_left_to_vllm: dict[str, str] = {}  # by a backend's name, the path of vLLM's class


def read_setting(setting: str) -> CacheConfig:
    try:
        config = CacheConfig.parse(setting)
    except ArgumentError as error:
        raise ArgumentError(f"{error} (in KVATTN_VLLM={setting})") from None
    for name in ("values_shared_with_keys", "no_values"):
        if getattr(config, name):
            raise ArgumentError(f"kvattn: KVATTN_VLLM has {name}, but vLLM's layers store values")
    return config


def config_for(config: CacheConfig, dtype: torch.dtype) -> CacheConfig:
    """An integer hint leaves keys in 16 bits. A bfloat16 model's stay as they are, as in vLLM."""
    if (
        dtype == torch.bfloat16
        and config.kv_cache_precision in (None, "u8", "s8", "u4", "s4")
        and config.key_cache_precision is None
        and config.key_cache_group_size is None
    ):
        return replace(config, key_cache_precision="bf16")
    return config


def register(setting: str) -> None:
    """Takes the place of vLLM's CPU backend, as its CPU platform accepts no other name."""
    global _config
    _config = read_setting(setting)

    from vllm.platforms import current_platform

    if not current_platform.is_cpu():
        log.warning("kvattn: this vLLM does not run on the CPU, so attention is left to it")
        return
    check_hooks()

    from vllm.v1.attention.backends.registry import AttentionBackendEnum, register_backend

    register_backend(AttentionBackendEnum.CPU_ATTN, f"{__name__}._backend.Backend")
    for backend in AttentionBackendEnum:
        if backend.name in ("CPU_MLA", "AMX_MLA"):
            _left_to_vllm.setdefault(backend.name, backend.get_path())
            register_backend(backend, f"{__name__}.{backend.name}")


def chosen_config(dtype: torch.dtype) -> CacheConfig:
    assert _config is not None, "vLLM finds the backend only after `register`"
    return config_for(_config, dtype)


def __getattr__(name: str) -> object:
    """vLLM looks its MLA backends up here, only so that the user hears of it."""
    if name not in _left_to_vllm:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    log.warning("kvattn: latent attention (MLA) and its cache are left to vLLM's %s", name)
    module, _, backend = _left_to_vllm[name].rpartition(".")
    return getattr(importlib.import_module(module), backend)
