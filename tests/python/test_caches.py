"""Configurations, caches, edits and prompt files."""

import copy

import numpy as np
import pytest
import torch

import kvattn
from kvattn import CacheConfig, DenseCache, PagedCache, Request
from reference import assert_close, attention, normal

K, V = normal(200, 2, 32, seed=1), normal(200, 2, 32, seed=2)


def make(kind, config="kv_cache_precision=f32", tokens=200):
    if kind is DenseCache:
        cache = DenseCache(config, heads=2, key_dim=32, capacity=256)
    else:
        cache = PagedCache(config, heads=2, key_dim=32, pages=8)
        cache.create(0)
    cache.append(0, K[:tokens], V[:tokens])
    return cache


both_kinds = pytest.mark.parametrize("kind", [DenseCache, PagedCache])


def test_a_config_has_one_spelling():
    config = CacheConfig(
        kv_cache_precision="UINT8", key_cache_group_size="16", kv_cache_layout="0213"
    )
    assert config == CacheConfig.parse(str(config)) == eval(repr(config))
    assert (config.kv_cache_precision, config.key_cache_group_size) == ("u8", 16)
    assert config.kv_cache_layout == "0,2,1,3"
    resolved = CacheConfig().resolve(heads=1, key_dim=64, defaults="kv_cache_precision=u4")
    assert (resolved.key_cache_precision, resolved.value_cache_precision) == ("u8", "u4")
    assert CacheConfig(values_shared_with_keys=False).values_shared_with_keys is False


@pytest.mark.parametrize("value", ["u9", "u8; kv_cache_layout=tiled", "u8 # or u4", "u8:32", ""])
def test_a_wrong_setting_is_refused(value):
    with pytest.raises(kvattn.ArgumentError):
        CacheConfig(kv_cache_precision=value)


@both_kinds
@pytest.mark.parametrize("precision", "f32 f16 bf16 u8 s8 u4 s4 compact4 compact3".split())
def test_every_format_attends_to_what_it_stores(kind, precision):
    cache, q = make(kind, CacheConfig(kv_cache_precision=precision)), normal(3, 4, 32)
    keys, values = cache.read()
    assert np.linalg.norm(keys - K) < 0.3 * np.linalg.norm(K)
    assert_close(kvattn.attend(cache, 0, q, arithmetic="exact"), attention(q, keys, values))


@both_kinds
def test_edits(kind):
    cache = make(kind)
    assert cache.can_erase(0, 10, 20) and cache.can_keep(0, 100, [100, 103])
    cache.erase(0, 10, 20)
    cache.keep(0, 100, np.array([100, 103, 107]))
    assert cache.can_truncate(0, 102) and not cache.can_truncate(0, 104)
    cache.truncate(0, 102)
    cache.shrink()
    assert_close(cache.read()[1], V[[*range(10), *range(20, 110), 110, 113]], 0)
    out = torch.empty(3, 2, 32), torch.empty(3, 2, 32)
    assert cache.read(0, 4, out=out)[0] is out[0]
    assert_close(out[0], K[4:7], 0)


@both_kinds
def test_a_full_cache_refuses_and_then_grows(kind):
    cache = make(kind)
    more = np.concatenate([K, K])
    assert cache.can_append(0, 56) and not cache.can_append(0, 400)
    with pytest.raises(kvattn.CapacityError):
        cache.append(0, more, more)
    before = cache.bytes
    cache.grow(1000)
    cache.append(0, more, more)
    assert cache.length() == 600 and cache.bytes > before


@both_kinds
@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy, lambda cache: cache.clone()])
def test_a_copy_is_independent(kind, duplicate):
    cache = make(kind)
    twin = duplicate(cache)
    cache.truncate(0, 0)
    cache.append(0, V, K)
    assert_close(twin.read()[0], K, 0)
    assert repr(twin) == repr(eval(repr(twin))) and "key_cache_precision='f32'" in repr(twin)


def test_forks_share_pages():
    cache = make(PagedCache, tokens=100)
    cache.fork(0, 7)
    assert 7 in cache and 8 not in cache
    assert (cache.sequences, cache.shared_pages, cache.free_pages, cache.pages_held(7)) == (
        2,
        2,
        6,
        0,
    )
    assert cache.pages_needed([0, 7]) == 1
    cache.append([Request(0, 1), Request(7, 2)], K[:3], V[:3])
    cache.reorder([0, 7], [7, 0])
    cache.release(7)
    assert_close(cache.read(0, 100)[0], K[1:3], 0)


def test_a_window_frees_pages():
    cache = PagedCache(
        heads=2, key_dim=32, pages=16, page_size=16, window=20, keep_first=4, slack=2
    )
    cache.create(0)
    cache.append(0, K, V)
    cache.trim(0)
    assert (cache.window, cache.keep_first, cache.slack, cache.free_pages) == (20, 4, 2, 13)


def test_a_format_with_a_tail_takes_chunks():
    assert make(DenseCache, "kv_cache_precision=compact4", tokens=0).chunk_size(0, 500) == 63


def test_values_shared_with_keys():
    config = "values_shared_with_keys=true; kv_cache_precision=f32"
    cache, q = DenseCache(config, heads=2, key_dim=32, value_dim=8, capacity=200), normal(1, 2, 32)
    cache.append(0, K)
    assert_close(kvattn.attend(cache, 0, q, scale=32**-0.5), attention(q, K, K[..., :8]))


def test_copying_a_sequence():
    cache = make(PagedCache, tokens=1)
    assert kvattn.can_copy_sequence(kvattn.View(K, V), 0, cache, 0)
    kvattn.copy_sequence(kvattn.View(K, V), 0, cache, 0)
    cache.create(1)
    kvattn.copy_sequence(cache, 0, cache, 1)
    assert_close(cache.read(1)[1], V, 0)


def test_prompt_files(tmp_path):
    path, config = tmp_path / "bøk\udcff.kv", "kv_cache_precision=u8"
    saved = [make(DenseCache, config), make(PagedCache, config)]
    kvattn.save_prompt(path, saved, model="modèle", tokens=range(200))
    layers = [make(PagedCache, config, 0), make(DenseCache, config, 0)]
    with pytest.raises(kvattn.FileError, match="other"):
        kvattn.load_prompt(path, layers, model="other")
    info = kvattn.load_prompt(str(path), layers, match=torch.tensor([*range(195), 9]))
    assert info == kvattn.PromptInfo(195, "modèle", list(range(200)))
    assert_close(layers[0].read()[0], saved[0].read(0, 0, 195)[0], 0)


def test_a_file_of_another_fingerprint_is_refused(tmp_path):
    path, ours, layers = tmp_path / "a.kv", 2**64 - 1, [make(DenseCache, "kv_cache_precision=f16")]
    kvattn.save_prompt(path, layers, fingerprint=ours)
    with pytest.raises(kvattn.FileError, match="fingerprint"):
        kvattn.load_prompt(path, layers, fingerprint=ours - 1)
    assert kvattn.load_prompt(path, layers, fingerprint=ours).fingerprint == ours
    assert kvattn.load_prompt(path, layers).fingerprint == ours
    kvattn.save_prompt(path, layers)
    assert kvattn.load_prompt(path, layers, fingerprint=ours).fingerprint == 0
