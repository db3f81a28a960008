"""select_keys and score_keys against float64, and caches of index keys."""

import copy
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

import kvattn
from kvattn import CacheConfig, Request, Selection, View, attend, score_keys, select_keys
from reference import assert_close, attention, best, causal_mask, index_scores, normal

Q, K, W = normal(6, 8, 32), normal(200, 1, 32), normal(6, 8)
F32 = CacheConfig(kv_cache_precision="f32", no_values=True)
TOLERANCE = 2e-4  # scores reach 50


def causal_scores(q=Q, k=K, weights=W, **options):
    return np.where(causal_mask(len(q), len(k)), index_scores(q, k, weights, **options), -np.inf)


def index_cache(kind="dense", config=F32):
    """Sequence 0 has all of K, and sequence 1 its last 50 keys."""
    if kind == "dense":
        cache = kvattn.DenseCache(config, heads=1, key_dim=32, capacity=256, sequences=2)
    else:
        cache = kvattn.PagedCache(config, heads=1, key_dim=32, pages=8)
        cache.create(0)
        cache.create(1)
    cache.append(0, K)
    cache.append(1, K[150:])
    return cache


def as_batch(rows):
    """Two items, from [token][head]..."""
    return rows.reshape(2, -1, *rows.shape[1:]).swapaxes(1, 2)


@pytest.mark.parametrize("kind", ["dense", "paged"])
@pytest.mark.parametrize("precision", ["f32", "f16", "bf16", "u8", "s8", "u4", "s4"])
def test_each_format_scores_its_stored_keys(kind, precision):
    cache = index_cache(kind, CacheConfig(kv_cache_precision=precision, no_values=True))
    right = causal_scores(k=cache.read(0)[0])
    assert_close(score_keys(cache, 0, Q, W, arithmetic="exact"), right, TOLERANCE)
    top = select_keys(cache, 0, Q, W, count=20, arithmetic="exact")
    assert top.block == 1 and top.entries.dtype == np.int32
    assert top.entries.tolist() == best(right, 20)[:, 0].tolist()


@pytest.mark.parametrize("convert", [np.asarray, torch.from_numpy], ids=["numpy", "torch"])
@pytest.mark.parametrize("is_batch", [False, True])
def test_a_batch_with_a_short_sequence(convert, is_batch):
    short = causal_scores(Q[3:], K[150:], W[3:])
    short = np.pad(short, [(0, 0), (0, 0), (0, 150)], constant_values=-np.inf)
    right = np.concatenate([causal_scores(Q[:3], K, W[:3]), short])
    arrange = as_batch if is_batch else np.asarray
    arguments = index_cache(), [0, 1], convert(arrange(Q)), convert(arrange(W))
    scores, top = score_keys(*arguments), select_keys(*arguments, count=60)
    assert type(scores) is type(top.entries) is type(arguments[2])
    assert_close(scores, arrange(right), TOLERANCE)
    assert top.entries.tolist() == best(right, 60)[:, 0].tolist()


def test_half_inputs_give_float32_scores_unless_there_is_an_out():
    q, k, w = (torch.from_numpy(each).bfloat16() for each in (Q, K, W))
    right = causal_scores(*(each.float().numpy() for each in (q, k, w)))
    scores = score_keys(View(k), 0, q, w, arithmetic="exact")
    assert scores.dtype == torch.float32
    assert_close(scores, right, TOLERANCE)
    out = torch.zeros(210, 6, 1, dtype=torch.float16).permute(1, 2, 0)
    assert score_keys(View(k), 0, q, w, out=out, arithmetic="exact") is out
    assert out[..., :200].equal(scores.half()) and out[..., 200:].isneginf().all()


def test_the_options_of_scores():
    bias = normal(6, 1, 200)
    options = {"scale": -0.5, "lists": 2}
    scores = score_keys(View(K), 0, Q, causal=False, bias=bias, **options)
    assert_close(scores, index_scores(Q, K, **options) + bias, TOLERANCE)
    right = np.where(bias > 0, causal_scores(relu=False), -np.inf)
    right[..., :30] = -np.inf
    request = Request(first_key=30, bias=bias > 0)
    assert_close(score_keys(View(K), request, Q, W, relu=False), right, TOLERANCE)


def test_blocks_and_kept_entries():
    right = causal_scores(lists=2).reshape(6, 2, 25, 8).max(-1)
    right[..., [0, 23, 24]] = np.inf
    top = select_keys(View(K), 0, Q, W, count=7, block=8, keep_first=1, keep_last=2, lists=2)
    assert top.block == 8 and top.entries.tolist() == best(right, 7).tolist()


def test_pools():
    finished = (np.arange(100, 106) + 1) // 4
    right = np.where(np.arange(200) < finished[:, None, None], index_scores(Q, K, W), -np.inf)
    arguments = View(K), Request(position=100), Q, W
    assert_close(score_keys(*arguments, pool=4), right, TOLERANCE)
    top = select_keys(*arguments, count=6, pool=4, unfinished=True)
    assert top.block == 4 and top.entries[:, :5].tolist() == best(right, 5)[:, 0].tolist()
    assert top.entries[:, 5].tolist() == [25, 25, 25, -1, 26, 26]


def test_no_queries_and_no_keys():
    assert select_keys(View(K), 0, Q[:0], W[:0], count=3).entries.shape == (0, 3)
    assert score_keys(View(K), 0, Q[:0]).shape == (0, 1, 200)
    assert select_keys(View(K[:0]), 0, Q, count=2, causal=False).entries.tolist() == [[-1, -1]] * 6
    assert score_keys(View(K[:0]), 0, Q, causal=False).shape == (6, 1, 0)


@pytest.mark.parametrize("lists", [1, 2])
def test_a_selection_goes_to_attention(lists):
    q, k, v = normal(6, 4, 16), normal(200, 2, 16), normal(200, 2, 16, seed=1)
    top = select_keys(View(K), [0, 0], as_batch(Q), as_batch(W), count=20, lists=lists)
    mask = (top.entries.reshape(6, lists, 20, 1) == np.arange(200)).any(2).repeat(4 // lists, 1)
    right = attention(q, k, v, mask)
    assert_close(attend(View(k, v), [0, 0], q, selection=top), right)
    assert_close(attend(View(k, v), [0, 0], as_batch(q), selection=top), as_batch(right))
    assert_close(attend(View(k, v), Request(selection=top), q, causal=False), right)
    cache = kvattn.DenseCache("f32", heads=2, key_dim=16, capacity=200)
    cache.append(0, k[:197], v[:197])
    last = Selection(top.entries[3:])
    out = kvattn.append_and_attend(cache, 0, k[197:], v[197:], q[3:], selection=last)
    assert_close(out, right[3:])


def test_gradients_pass_a_selection_by():
    q, k, w = (torch.tensor(each, requires_grad=True) for each in (Q, K, W))
    top = select_keys(View(k), [0, 0], q, w, count=20)
    assert top.entries.tolist() == select_keys(View(K), [0, 0], Q, W, count=20).entries.tolist()
    mask = (top.entries[..., None] == torch.arange(200)).any(1)[:, None]
    ours, right = (
        torch.autograd.grad(attend(View(k, k), [0, 0], q, **option).square().sum(), (q, k))
        for option in ({"selection": top}, {"bias": mask})
    )
    torch.testing.assert_close(ours, right)
    with pytest.raises(kvattn.ArgumentError, match="requires gradients"):
        score_keys(View(K), 0, Q, w)
    with torch.no_grad():
        assert_close(score_keys(View(k), 0, q, w), causal_scores(), TOLERANCE)


@pytest.mark.parametrize("transform", [make_fx, torch.vmap, torch.func.grad])
def test_traces_and_transforms_are_refused(transform):
    for call in (
        lambda q: score_keys(View(K), 0, q),
        lambda q: select_keys(View(K), 0, q, count=2),
    ):
        with pytest.raises(kvattn.ArgumentError, match="cannot trace, map or differentiate"):
            transform(call)(torch.from_numpy(Q)[None])


def test_a_trace_takes_a_selection_and_compile_makes_one():
    q, k = torch.from_numpy(Q), torch.from_numpy(K)

    def over(q, entries):
        return attend(View(k, k), 0, q, selection=Selection(entries))

    def whole(q):
        return over(2 * q, select_keys(View(k), 0, q + 1, count=9).entries)

    first, second = (select_keys(View(k), 0, each, count=9).entries for each in (q, -q))
    assert make_fx(over)(q, first)(q, second).equal(over(q, second))
    compiled = torch.compile(whole, backend="eager")
    assert compiled(q).equal(whole(q)) and compiled(-q).equal(whole(-q))


def test_scores_fit_a_cache_that_another_thread_changes():
    cache, right = index_cache(), index_scores(Q, K, W)

    def change():
        for _ in range(300):
            cache.truncate(0, 100)
            cache.append(0, K[100:])

    with ThreadPoolExecutor(1) as pool:
        changing = pool.submit(change)
        all_scores = [score_keys(cache, 0, Q, W, causal=False) for _ in range(100)]
        changing.result()
    for scores in all_scores:
        assert_close(scores, right[..., : scores.shape[2]], TOLERANCE)


@pytest.mark.parametrize("kind", ["dense", "paged"])
def test_a_cache_without_values_does_all_but_attend(kind, tmp_path):
    cache = index_cache(kind)
    assert cache.value_dim == 0 and cache.config.no_values
    assert eval(repr(cache), vars(kvattn)).config == cache.config
    keys, values = cache.read(1)
    assert keys.tolist() == K[150:].tolist() and values.shape == (50, 1, 0)
    assert cache.read(1, out=(torch.empty(50, 1, 32), None))[0].tolist() == keys.tolist()
    cache.append(1, keys, values)
    cache.erase(1, 10, 95)
    kvattn.save_prompt(tmp_path / "index.kv", [cache], 1)
    other = copy.deepcopy(cache)
    kvattn.load_prompt(tmp_path / "index.kv", [other], 0)
    assert other.read(0)[0].tolist() == [*K[150:160].tolist(), *K[195:].tolist()]
    kvattn.copy_sequence(View(K[:7]), 0, other, 1)
    assert other.read(1)[0].tolist() == K[:7].tolist()
    for call in (
        lambda: cache.append(0, K[:1], K[:1]),
        lambda: attend(cache, 0, Q),
        lambda: kvattn.append_and_attend(cache, 0, K[:6], None, Q),
    ):
        with pytest.raises(kvattn.ArgumentError, match="no values"):
            call()
    assert cache.length(0) == 200


def test_a_nan_is_scored_but_not_chosen():
    keys = K.copy()
    keys[17, 0, 3] = np.nan
    assert np.isnan(score_keys(View(keys), 0, Q, W)[..., 17]).all()
    with pytest.raises(kvattn.ArgumentError, match="NaN for key 17"):
        select_keys(View(keys), 0, Q, W, count=4)
    assert select_keys(View(keys), Request(first_key=18), Q, W, count=4).entries.min() >= 18


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"source": K}, "source is a ndarray"),
        ({"source": View(normal(9, 2, 32))}, "2 heads"),
        ({"batch": 1}, "sequence is 1"),
        ({"queries": Q[..., :8]}, "queries are 6 x 8 x 8"),
        ({"head_weights": W.T}, r"head_weights has shape \(8, 6\); it must be \(6, 8\)"),
        ({"head_weights": W > 0}, "head_weights has type bool"),
        ({"count": 0}, "count is 0"),
        ({"count": 1 << 60}, "count is"),
        ({"block": 0}, "block is 0"),
        ({"keep_first": 3, "keep_last": 2}, "keep_last"),
        ({"lists": 3}, "lists is 3"),
        ({"lists": -1}, "lists is -1"),
        ({"pool": 4}, "has no position"),
        ({"unfinished": True}, "needs a pool"),
        ({"relu": "no"}, "relu is a str"),
        ({"bias": normal(6, 8, 200)}, "bias is for 8 heads"),
    ],
)
def test_wrong_arguments(changes, words):
    arguments = {"source": View(K), "batch": 0, "queries": Q, "head_weights": W, "count": 4}
    with pytest.raises(kvattn.ArgumentError, match=words):
        select_keys(**arguments | changes)


def test_wrong_outs_and_selections():
    top, keys = Selection([[0]] * 6), normal(200, 1, 32)
    for call, words in [
        (lambda: score_keys(View(K), 0, Q, out=normal(6, 1, 199)), "must have 200"),
        (lambda: score_keys(View(K), 0, Q, out=normal(6, 2, 200)), "out has shape"),
        (lambda: score_keys(View(keys), 0, Q, out=keys.reshape(-1, 1, 200)[:6]), "lies within"),
        (lambda: attend(View(K, K), 0, Q[:5], selection=top), "for 5 queries"),
        (lambda: attend(View(K, K), 0, Q, selection=top.entries), "selection is a list"),
        (lambda: attend(View(K, K), Request(selection=top), Q, selection=top), "only one"),
    ]:
        with pytest.raises(kvattn.ArgumentError, match=words):
            call()
