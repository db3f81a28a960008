"""Index keys in a ModelCache."""

import gc

import numpy as np
import pytest
import torch

import kvattn
from kvattn import ArgumentError, ModelCache, Request, layer_spec, score_keys, select_keys
from reference import assert_close, attention, best, causal_mask, index_scores, normal

Q, K, V = normal(150, 4, 16), normal(150, 2, 16), normal(150, 2, 16, seed=1)
INDEX_Q, INDEX_K, W = normal(150, 24, 32), normal(150, 1, 32), normal(150, 24)
LAYER = layer_spec("f32", heads=2, key_dim=16)


def new_cache(pool=1):
    cache = ModelCache([LAYER.with_index("f32", key_dim=32, pool=pool)], 1 << 22)
    cache.create(0)
    cache.create(1)
    return cache


def fill(cache, sequence, tokens, pool=1):
    with cache.begin(sequence, range(tokens)) as step:
        step.append_index(layer=0, keys=INDEX_K[: tokens // pool])
        step.append(0, K[:tokens], V[:tokens])
        step.commit()


@pytest.mark.parametrize("pool", [1, 4])
def test_steps_select_and_attend(pool):
    finished = (np.arange(150)[:, None, None] + 1) // pool
    scores = np.where(np.arange(150) < finished, index_scores(INDEX_Q, INDEX_K, W), -np.inf)
    mask = (best(scores, 9)[..., None] == np.arange(150) // pool).any(2)
    mask |= (np.arange(150) >= finished * pool) & causal_mask(150, 150)
    right = attention(Q, K, V, mask)
    options = {"count": 9 + (pool > 1), "unfinished": pool > 1}
    cache = new_cache(pool)
    for first, end in [(0, 2), (2, 101), (101, 102), (102, 103), (103, 104), (104, 150)]:
        new = slice(first, end)
        with cache.begin(0, range(first, end)) as step:
            step.append_index(0, INDEX_K[first // pool : end // pool])
            arguments = step.index(layer=0), 0, INDEX_Q[new], W[new]
            assert_close(score_keys(*arguments), scores[new, :, : end // pool], 3e-4)
            top = select_keys(*arguments, **options)
            assert_close(step.attend(0, K[new], V[new], Q[new], selection=top), right[new])
            step.commit()
    assert cache.read_index(0, 0).tolist() == INDEX_K[: 150 // pool].tolist()
    out = torch.empty(5, 1, 32)
    assert cache.read_index(layer=0, sequence=0, first=3, end=8, out=out) is out
    assert out.tolist() == INDEX_K[3:8].tolist()
    with pytest.raises(ArgumentError, match=f"holds {150 // pool}"):
        cache.read_index(0, 0, end=150 // pool + 1)


def test_a_draft_tree_sees_only_its_path():
    cache, tree = new_cache(), Request(0, parents=[-1, 0, 0])
    fill(cache, 0, 2)
    with cache.begin(tree, [2, 3, 4]) as step:
        step.append_index(0, INDEX_K[2:5])
        top = select_keys(step.index(0), tree, INDEX_Q[:3], count=4)
        assert top.entries.tolist() == [[0, 1, 2, -1], [0, 1, 2, 3], [0, 1, 2, 4]]
        step.attend_with(tree, 0, K[2:5], V[2:5], Q[2:5], selection=top)
        step.keep(0, 2, [2, 4])
        step.commit()
    assert cache.read_index(0, 0).tolist() == INDEX_K[[0, 1, 2, 4]].tolist()


def test_each_item_of_a_batch_must_have_its_own_finished_pools():
    cache, keys = new_cache(pool=4), INDEX_K[:4].reshape(2, 1, 2, 32)
    with cache.begin([Request(0, 4), Request(1, 12)], range(16)) as step:
        with pytest.raises(ArgumentError, match="sequence 0 gets 1 index keys"):
            step.append_index(0, keys)
        with pytest.raises(ArgumentError, match="an item for each"):
            step.append_index(0, keys.reshape(4, 1, 1, 32))
    with cache.begin([Request(0, 8), Request(1, 9)], range(17)) as step:
        step.append_index(0, keys)
        step.append(0, K[:17], V[:17])
        step.commit()
    assert cache.read_index(0, 1).tolist() == INDEX_K[2:4].tolist()


def test_prefixes_and_files_have_the_index_keys(tmp_path):
    cache, other = new_cache(), new_cache()
    fill(cache, 0, 100)
    kvattn.save_prompt(tmp_path / "prompt.kv", cache, 0, tokens=range(100))
    kvattn.load_prompt(tmp_path / "prompt.kv", other, 1)
    assert other.read_index(0, 1).tolist() == INDEX_K[:100].tolist()
    cache.release(0)
    assert cache.create(2, [*range(70), 0]) == 70
    assert cache.read_index(0, 2).tolist() == INDEX_K[:70].tolist()


@pytest.mark.parametrize("ending", ["commit", "undo"])
def test_an_index_keeps_its_step_alive_and_ends_with_it(ending):
    step = new_cache().begin(0, range(3))
    with pytest.raises(ArgumentError, match="call append_index first"):
        step.index(0)
    step.append_index(0, INDEX_K[:3])
    step.append(0, K[:3], V[:3])
    index = step.index(0)
    assert isinstance(index, kvattn.StepIndex)
    right = score_keys(index, 0, INDEX_Q[:3])
    getattr(step, ending)()
    with pytest.raises(ArgumentError, match="step"):
        score_keys(index, 0, INDEX_Q[:3])

    step = new_cache().begin(0, range(3))
    step.append_index(0, INDEX_K[:3])
    index = step.index(0)
    del step
    gc.collect()
    assert score_keys(index, 0, INDEX_Q[:3]).tolist() == right.tolist()


def test_specs():
    spec = LAYER.with_index(config="u8", key_dim=32, pool=2)
    assert spec.config == LAYER.config and "with_index" not in repr(LAYER)
    assert repr(eval(repr(spec), vars(kvattn))) == repr(spec)
    assert ModelCache.bytes_for([spec], 9999) > ModelCache.bytes_for([LAYER], 9999)
    cache = ModelCache([spec, kvattn.reader_spec(0), LAYER], 1 << 22)
    cache.create(0)
    assert cache.layers == 3 and cache.read_index(0, 0).shape == (0, 1, 32)
    for call, words in [
        (lambda: spec.with_index(key_dim=32), "already"),
        (lambda: kvattn.reader_spec(0).with_index(key_dim=32), "from layer_spec"),
        (lambda: LAYER.with_index(key_dim=0), "key_dim"),
        (lambda: LAYER.with_index(key_dim=32, pool=0), "pool"),
        (lambda: LAYER.with_index("compact4", key_dim=64), "index keys"),
        (lambda: cache.read_index(1, 0), "layer 1 has no index keys"),
        (lambda: cache.read_index(3, 0), "layer is 3"),
        (lambda: cache.begin(0, [1]).index(2), "layer 2 has no index keys"),
    ]:
        with pytest.raises(ArgumentError, match=words):
            call()
