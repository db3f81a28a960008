"""What the manual promises and tests/python does not show: arguments by name, fields by position,
and defaults."""

from pathlib import Path

import numpy as np
import pytest
import torch
import transformers

import kvattn
from kvattn import CacheConfig, DenseCache, PagedCache, Request, Selection, View, Weights
from kvattn.transformers import Cache, FallbackWarning, make_cache

F32 = "kv_cache_precision=f32"
ROWS = np.repeat(np.arange(10, dtype=np.float32), 8).reshape(10, 1, 8)  # token i is all i


def tokens(cache, sequence=0):
    return cache.read(sequence=sequence)[0][:, 0, 0].tolist()


@pytest.fixture(params=["dense", "paged"])
def cache(request):
    shape = {"config": F32, "heads": 1, "key_dim": 8, "huge_pages": False}
    if request.param == "dense":
        made = DenseCache(**shape, capacity=16)
    else:
        made = PagedCache(**shape, pages=4, page_size=16)
        made.create(sequence=0)
    made.append(batch=0, keys=ROWS, values=ROWS)
    return made


def test_defaults():
    dense, paged = (
        DenseCache(heads=1, key_dim=8, capacity=1),
        PagedCache(heads=1, key_dim=8, pages=1),
    )
    assert (dense.heads, dense.key_dim, dense.value_dim, dense.sequences) == (1, 8, 8, 1)
    assert dense.config.key_cache_precision == "f16"
    assert (paged.page_size, paged.window, paged.keep_first) == (64, 0, 0)
    threads = kvattn.get_num_threads()
    kvattn.set_num_threads(threads=1)
    assert kvattn.get_num_threads() == 1
    kvattn.set_num_threads(None)
    assert kvattn.get_num_threads() == threads


def test_the_instruction_set_has_one_of_the_manuals_names():
    manual = (Path(__file__).parents[2] / "docs/building.md").read_text()
    assert f"\n| `{kvattn.isa()}` |" in manual
    # Only a set that a matrix unit adds to can be left by a fallback.
    assert kvattn.isa_fallback() == "" or kvattn.isa() in ("avx512_vnni", "neon_bf16")


def test_base_classes():
    assert issubclass(kvattn.Error, RuntimeError) and issubclass(FallbackWarning, UserWarning)
    assert issubclass(Cache, transformers.Cache)


def test_the_order_of_fields():
    request, selection, weights = Request(5, 2), Selection([[0]], 4), Weights(ROWS, [1], 7)
    assert (request.sequence, request.queries) == (5, 2)
    assert (selection.entries, selection.block) == ([[0]], 4)
    assert weights.out is ROWS and (weights.heads, weights.first_key) == ([1], 7)
    assert View(ROWS, None).keys is ROWS


def test_a_config_has_each_setting_as_a_field():
    settings = {
        "kv_cache_precision": "f16",
        "key_cache_precision": "u8",
        "value_cache_precision": "u4",
        "key_cache_group_size": "channel",
        "value_cache_group_size": 16,
        "kv_cache_layout": "0,2,1,3",
        "key_cache_layout": "tiled",
        "value_cache_layout": "0,1,2,3",
        "values_shared_with_keys": False,
        "no_values": False,
    }
    config = CacheConfig(**settings)
    assert {name: getattr(config, name) for name in settings} == settings
    assert all(getattr(CacheConfig(), name) is None for name in settings)
    assert {config} == {CacheConfig.parse(text=str(config))}


def test_editing(cache):
    assert cache.can_append(batch=0, tokens=6) and cache.chunk_size(sequence=0, tokens=6) == 6
    assert cache.can_erase(sequence=0, first=1, end=3)
    cache.erase(sequence=0, first=1, end=3)
    assert cache.can_keep(sequence=0, first=2, positions=[3, 5, 6])
    cache.keep(sequence=0, first=2, positions=[3, 5, 6])
    assert cache.can_truncate(sequence=0, length=4)
    cache.truncate(sequence=0, length=4)
    assert tokens(cache) == [0, 3, 5, 7] and cache.length(sequence=0) == 4
    assert cache.read(first=1, end=2)[1].tolist() == ROWS[3:4].tolist()


def test_pages_and_room():
    dense, paged = (
        DenseCache(heads=1, key_dim=8, capacity=1),
        PagedCache(heads=1, key_dim=8, pages=1),
    )
    dense.grow(capacity=128)
    paged.grow(pages=3)
    assert (dense.capacity, paged.pages) == (128, 3)
    paged.create(7)
    assert paged.pages_needed(batch=7, tokens=65) == 2
    paged.fork(source=7, target=9)
    paged.append(9, ROWS, ROWS)
    paged.reorder(sequences=[7, 9], parents=[9, 7])
    paged.release(sequence=9)
    paged.trim(sequence=7)
    assert tokens(paged, 7) == list(range(10)) and paged.pages_held(sequence=7) == 1


def test_attending_and_merging(cache):
    weights = Weights(out=np.empty((1, 1, 4), np.float32), heads=[0], first_key=6)
    requests = Request(end_key=6), Request(sequence=0, queries=1, first_key=6, weights=weights)
    parts = [
        kvattn.attend(cache=cache, batch=each, queries=ROWS[:1], arithmetic="fast", return_lse=True)
        for each in requests
    ]
    np.testing.assert_allclose(weights.out, 0.25, rtol=1e-5)
    np.testing.assert_allclose(kvattn.merge(parts=parts), 4.5, rtol=1e-5)


def test_copying_saving_and_loading(cache, tmp_path):
    source = View(keys=ROWS[5:], values=ROWS[5:])
    arguments = {"source": source, "source_sequence": 0, "target": cache, "target_sequence": 0}
    assert kvattn.can_copy_sequence(**arguments)
    kvattn.copy_sequence(**arguments)
    place = {"path": tmp_path / "prompt.kv", "layers": [cache], "sequence": 0}
    kvattn.save_prompt(**place)
    cache.truncate(0, 0)
    assert kvattn.load_prompt(**place) == kvattn.PromptInfo(length=5, model="", tokens=[])
    assert tokens(cache) == [5, 6, 7, 8, 9]


@torch.no_grad()
def test_transformers(tmp_path):
    config = transformers.LlamaConfig(
        vocab_size=64,
        hidden_size=64,
        intermediate_size=64,
        num_hidden_layers=1,
        num_attention_heads=2,
    )
    model = transformers.AutoModelForCausalLM.from_config(
        config, attn_implementation="kvattn"
    ).eval()
    cache = make_cache(model=model, config=CacheConfig(kv_cache_precision="f32"))
    ids, path = torch.arange(40).view(2, 20), tmp_path / "prompt.kv"
    right = model(ids, cache=cache).logits[1:, -1:]
    cache.save_prompt(path=path, row=1, model="tiny", tokens=ids[1])
    cache.reset()
    assert cache.get_seq_length() == 0
    assert cache.load_prompt(path=path, model="tiny", match=ids[1]).length == 19
    torch.testing.assert_close(model(ids[1:, -1:], cache=cache).logits, right, atol=1e-4, rtol=0)
