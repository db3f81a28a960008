"""append_and_attend, against append and attend, and against decoding."""

import numpy as np
import pytest
import torch

import kvattn
from kvattn import Request, View, Weights, append_and_attend, attend
from reference import assert_close, attention, normal

Q, K, V = normal(400, 4, 64), normal(400, 2, 64), normal(400, 2, 64, seed=1)


def make(kind, precision="f32"):
    config = f"kv_cache_precision={precision}"
    if kind == "dense":
        return kvattn.DenseCache(config, heads=2, key_dim=64, capacity=400, sequences=2)
    cache = kvattn.PagedCache(config, heads=2, key_dim=64, pages=14)
    cache.create(0)
    cache.create(1)
    return cache


kinds = pytest.mark.parametrize("kind", ["dense", "paged"])


@kinds
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"causal": False, "lookahead": 2, "scale": 0.3, "softcap": 2, "arithmetic": "exact"},
        {"window": 7, "keep_first": 2, "sinks": normal(4), "alibi_slopes": [0.1] * 4},
        {"bias": normal(30, 1, 20)},
    ],
)
def test_a_ragged_step_is_an_append_and_then_attention(kind, options):
    ours, right, weights = make(kind), make(kind), np.empty((2, 20, 1, 20), np.float32)

    def batch(i):
        return [Request(1, 20, weights=Weights(weights[i], [3])), 0]

    right.append(batch(0), K[:30], V[:30])
    results = append_and_attend(ours, batch(1), K[:30], V[:30], Q[:30], return_lse=True, **options)
    expected = attend(right, batch(0), Q[:30], return_lse=True, **options)
    for pair in [*zip(results, expected, strict=True), weights, (ours.read(1), right.read(1))]:
        assert_close(*pair)


@kinds
def test_a_batch_of_torch_tensors(kind):
    q, k, v = (torch.from_numpy(x).unflatten(0, (2, 200)).transpose(1, 2) for x in (Q, K, V))
    out = torch.empty_like(q)
    assert append_and_attend(make(kind), [1, 0], k, v, q, out=out) is out
    assert_close(out[1].transpose(0, 1), attention(Q[200:], K[200:], V[200:]))


def test_values_that_are_shared_with_the_keys():
    config = "kv_cache_precision=f32; values_shared_with_keys=true"
    cache = kvattn.DenseCache(config, heads=2, key_dim=64, value_dim=32, capacity=9)
    out = append_and_attend(cache, 0, K[:9], None, Q[:9], scale=0.125)
    assert_close(out, attention(Q[:9], K[:9], K[:9, :, :32]))


@kinds
def test_a_long_prompt_is_as_exact_as_decoding(kind):
    cache = make(kind, "compact4")
    steps = [append_and_attend(cache, 0, *(x[i : i + 1] for x in (K, V, Q))) for i in range(400)]
    assert_close(append_and_attend(cache, 1, K, V, Q), np.concatenate(steps), 2e-3)
    with pytest.raises(kvattn.ArgumentError, match="append_and_attend"):
        attend(cache, 1, Q)
    coded = attend(cache, 1, Q, accept_coded_past=True, arithmetic="exact")
    assert_close(coded, attention(Q, *cache.read(1)))


def test_one_truncate_undoes_a_step_that_outruns_the_window():
    cache = kvattn.PagedCache("kv_cache_precision=f16", heads=2, key_dim=64, pages=9, window=64)
    cache.create(0)
    append_and_attend(cache, 0, K[:100], V[:100], Q[:100])
    before = attend(cache, 0, Q[99:100])
    append_and_attend(cache, 0, K[100:], V[100:], Q[100:])
    cache.truncate(0, 100)
    assert_close(attend(cache, 0, Q[99:100]), before, 0)


@kinds
@pytest.mark.parametrize(
    ("changed", "words"),
    [
        ({"cache": View(K, V)}, "cache is a View"),
        ({"keys": K[:4], "values": V[:4]}, "keys"),
        ({"values": V[:4]}, "values has shape"),
        ({"values": None}, "values"),
        ({"values": np.full((6, 2, 64), np.nan, np.float32)}, "nan"),
        ({"keys": normal(3, 2, 2, 64), "values": normal(3, 2, 2, 64)}, "each of the 2 sequences"),
        ({"queries": Q[:6, :3]}, "3 heads"),
        ({"queries": Q[:6, :2], "out": V[:6]}, "memory of values"),
        ({"batch": [0, 0]}, "twice"),
        ({"window": 0}, "window"),
    ],
)
def test_a_refused_step_appends_nothing(kind, changed, words):
    cache = make(kind)
    arguments = {"cache": cache, "batch": [0, 1], "keys": K[:6], "values": V[:6], "queries": Q[:6]}
    with pytest.raises(kvattn.ArgumentError, match=words):
        append_and_attend(**arguments | changed)
    assert (cache.length(0), cache.length(1)) == (0, 0)
