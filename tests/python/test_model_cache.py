"""ModelCache and its steps."""

import copy
import gc
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

import kvattn
from kvattn import (
    ArgumentError,
    CapacityError,
    LayerSpec,
    ModelCache,
    Request,
    Step,
    TokenMark,
    Weights,
    layer_spec,
    reader_spec,
    state_spec,
)
from reference import assert_close, attention, normal

Q, K, V = normal(400, 4, 32), normal(400, 2, 32), normal(400, 2, 32, seed=1)  # by id
FULL = layer_spec("f32", heads=2, key_dim=32)
SLIDING = layer_spec("f32", heads=2, key_dim=32, window=20, keep_first=0, slack=64)
IDS = np.arange(300)


def make(*layers, size=1 << 24):
    return ModelCache(layers or [FULL], bytes=size, checkpoint_every=128, huge_pages=False)


def run(cache, sequence, ids):
    """Takes a step in layers that all have keys, and returns the last one's outputs."""
    with cache.begin(sequence, ids) as step:
        outputs = [step.attend(layer, K[ids], V[ids], Q[ids]) for layer in range(cache.layers)]
        step.commit()
    return outputs[-1]


def answer(cache, sequence, ids, **options):
    reused = cache.create(sequence, ids, **options)
    outputs = run(cache, sequence, ids[reused:])
    cache.release(sequence)
    return reused, outputs


def test_each_kind_of_layer_in_a_mixed_batch():
    shared = "kv_cache_precision=f32; values_shared_with_keys=true"
    latent = layer_spec(config=shared, heads=2, key_dim=32, value_dim=16)
    cache = make(FULL, SLIDING, reader_spec(owner=0), latent, FULL)
    cache.create(5)
    cache.create(-2)
    step = cache.begin(batch=[Request(5, 90), -2], ids=IDS[:100])
    k, v, q = K[:100], V[:100], Q[:100]
    full = step.attend(layer=0, keys=k, values=v, queries=q)
    assert_close(full[:90], attention(q[:90], k[:90], v[:90]))
    assert_close(full[90:], attention(q[90:], k[90:], v[90:]))
    window = (np.tri(90, dtype=bool) & ~np.tri(90, k=-20, dtype=bool))[:, None]
    assert_close(step.attend(1, k, v, q)[:90], attention(q[:90], k[:90], v[:90], window))
    assert_close(step.attend(2, None, None, q), full, 0)
    assert_close(step.attend_with([5, -2], 2, None, None, q[[89, 99]]), full[[89, 99]])
    out = step.attend(3, k, None, q, scale=32**-0.5)
    assert_close(out[90:], attention(q[90:], k[90:], k[90:, :, :16]))
    with pytest.raises(ArgumentError, match="layer 4 has not stored"):
        step.commit()
    step.append(4, k, v)
    assert isinstance(step, Step) and step.is_open and cache.length(5) == 0
    step.commit()
    assert (step.is_open, cache.length(5), cache.length(-2)) == (False, 90, 10)
    assert_close(cache.read(layer=2, sequence=-2, first=1, end=4)[1], v[91:94], 0)
    assert isinstance(latent, LayerSpec) and latent.config.values_shared_with_keys
    assert state_spec(bytes=8).config is None
    assert repr(eval(repr(SLIDING), vars(kvattn))) == repr(SLIDING)


def test_options_and_batches_of_torch_tensors():
    q, k, v = (torch.from_numpy(x[:60]).unflatten(0, (2, 30)).transpose(1, 2) for x in (Q, K, V))
    options = {"scale": 0.3, "softcap": 2, "window": 9, "sinks": normal(4), "return_lse": True}
    options["bias"] = torch.from_numpy(normal(2, 1, 30, 30))
    weights = np.empty((2, 30, 1, 30), np.float32)
    right = kvattn.attend(
        kvattn.View(k, v), [0, Request(1, weights=Weights(weights[0], [3]))], q, **options
    )
    cache = make(FULL, FULL)
    cache.create(0)
    cache.create(1)
    with cache.begin([0, 1], torch.arange(60).view(2, 30)) as step:
        own = [0, Request(1, weights=Weights(weights[1], [3]))]
        for ours in (
            step.attend(0, k, v, q, **options),
            step.attend_with(own, 1, k, v, q, **options),
        ):
            torch.testing.assert_close(ours, right)
    assert_close(*weights)


@pytest.mark.parametrize("kind", [list, np.int32, np.int64, torch.tensor])
def test_a_prefix_is_reused_within_its_scope(kind):
    cache, ids = make(), kind(IDS[:200].tolist())
    answer(cache, 0, IDS[:150], scope=7)
    assert (cache.sequences, cache.prefixes) == (0, 1)
    assert cache.bytes_live() < cache.bytes_used() <= cache.bytes
    assert (cache.reusable(ids), cache.reusable(prompt=ids, scope=7)) == (0, 150)
    assert cache.create(sequence=1, prompt=ids, scope=7) == 150 and 1 in cache
    assert cache.step_size(sequence=1, ids=ids[150:]) == 50
    assert_close(run(cache, 1, IDS[150:200]), attention(Q[150:200], K[:200], V[:200]))
    cache.release(1)
    cache.drop_prefixes()
    assert cache.reusable(ids, scope=7) == 0 and 1 not in cache


@pytest.mark.parametrize("key", [5, -5, 2**64 - 1, np.uint64(2**63)])
def test_marks_part_prompts_with_the_same_ids(key):
    cache = make()
    cache.create(0)
    cache.mark(sequence=0, mark=TokenMark(first=70, end=90, key=key))
    run(cache, 0, IDS[:100])
    marks = [TokenMark(70, 90, key)], [TokenMark(70, 90, 6)], [TokenMark(70, 90)], None
    assert [cache.reusable(IDS, marks=each) for each in marks] == [100, 70, 70, 70]


def test_edits():
    cache = make(FULL, SLIDING)
    cache.create(0)
    run(cache, 0, IDS[:10])
    assert cache.checkpoint(sequence=0) is True
    cache.fork(source=0, target=1)
    assert cache.can_erase(1, 1, 3) and cache.can_keep(1, 2, [3, 5])
    cache.erase(1, 1, 3)
    cache.keep(1, 2, [3, 5])
    with cache.begin(Request(1, parents=[-1, 0, 0]), [20, 21, 22]) as step:
        for layer in range(2):
            step.attend(layer, K[20:23], V[20:23], Q[20:23])
        step.keep(sequence=1, first=4, positions=[4, 6])
        step.commit()
    assert_close(cache.read(1, 1)[0], K[[0, 3, 5, 7, 20, 22]], 0)
    run(cache, 0, IDS[10:])
    assert cache.can_truncate(0, 10)
    cache.truncate(0, 10)
    assert_close(cache.read(1, 0)[0], K[:10], 0)


def test_a_step_that_is_left_or_dropped_is_undone():
    cache = make()
    cache.create(0)
    with pytest.raises(KeyError), cache.begin(0, [1]) as step:
        step.append(0, K[:1], V[:1])
        raise KeyError
    with pytest.raises(ArgumentError, match="has ended"):
        step.commit()
    step.undo()
    step = cache.begin(0, [1])
    with pytest.raises(ArgumentError, match="open step"):
        cache.release(0)
    del step
    assert_close(run(cache, 0, IDS[5:9]), attention(Q[5:9], K[5:9], V[5:9]))


def test_a_step_keeps_its_cache_and_its_requests_alive():
    cache, bias = make(), np.tri(3, dtype=bool)[::-1, None].copy()
    right = attention(Q[:3], K[:3], V[:3], bias)
    cache.create(0)
    step = cache.begin(Request(0, bias=bias, causal=False), IDS[:3])
    held = weakref.ref(cache), weakref.ref(bias)
    del cache, bias
    gc.collect()
    assert all(each() is not None for each in held)
    assert_close(step.attend(0, K[:3], V[:3], Q[:3]), right)
    del step
    assert all(each() is None for each in held)


def test_a_requests_tensors_may_move_while_its_step_is_open():
    cache, bias, out = make(), torch.zeros(3, 1, 3), torch.zeros(3, 1, 3)
    cache.create(0)
    request = Request(0, bias=bias, weights=Weights(out, [0]), causal=False)
    with cache.begin(request, IDS[:3]) as step:
        freed = bias.data, out.data  # kept, so that a fault shows as a wrong value
        bias.data, out.data = torch.eye(3).log()[:, None], torch.zeros(3, 1, 3)
        assert_close(step.attend(0, K[:3], V[:3], Q[:3]), V[:3].repeat(2, 1))
    assert_close(out[:, 0].numpy(), np.eye(3))
    assert not freed[1].any()


def test_states_follow_commits_and_their_arrays_outlive_steps():
    cache = make(state_spec(16))
    cache.create(0)

    def add(cache, sequence, number, commits=True):
        with cache.begin(sequence, [number]) as step:
            state = step.state(layer=0, sequence=sequence).view(np.int64)
            step.state(0, sequence).view(np.int64)[:] += number
            if commits:
                step.commit()
        return state

    add(cache, 0, 3)[:] = -1
    add(cache, 0, 100, commits=False)[:] = -1
    cache.fork(0, 1)
    states = add(cache, 1, 4), add(cache, 0, 5)
    del cache
    assert [each.tolist() for each in states] == [[7, 7], [8, 8]]


def test_the_budget():
    size = ModelCache.bytes_for(layers=[FULL], tokens=100, step=100)
    cache = make(size=size)
    cache.create(0)
    assert cache.can_begin(0) and cache.can_begin(0, IDS[:100])
    assert not cache.can_begin(Request(0, 10_000))
    for call in cache.begin, lambda _, ids: cache.create(1, ids):
        with pytest.raises(CapacityError):
            call(0, range(10_000))
    for first in range(1, 200, 20):
        answer(cache, 1, IDS[first : first + 100])
        assert cache.bytes_used() <= size


def test_a_loaded_prompt_is_a_prefix(tmp_path):
    cache, path = make(FULL, SLIDING), tmp_path / "prompt.kv"
    cache.create(3)
    run(cache, 3, IDS[:100])
    kvattn.save_prompt(path, cache, 3, model="tiny")
    other = make(FULL, SLIDING)
    assert kvattn.load_prompt(path, other, 9) == kvattn.PromptInfo(100, "tiny", list(range(100)))
    reused, outputs = answer(other, 0, IDS[:110])
    assert reused == 100
    assert_close(outputs, run(cache, 3, IDS[100:110]), 0)


def test_a_layer_is_copied_to_a_cache_of_its_own():
    cache = make(FULL, layer_spec("compact4", heads=2, key_dim=32, window=100))
    cache.create(3)
    run(cache, 3, IDS)
    paged = kvattn.PagedCache("compact4", heads=2, key_dim=32, pages=9, window=100)
    paged.create(0)
    cache.copy_to(layer=1, sequence=3, target=paged, target_sequence=0)
    assert_close(paged.read(0, 200), cache.read(1, 3, 200), 0)


def test_threads_share_a_cache():
    cache = make(SLIDING, FULL, size=1 << 20)

    def serve(number):
        ids = np.r_[IDS[:130], IDS[130 + number : 170 + number]]
        assert_close(answer(cache, number, ids)[1][-1:], attention(Q[ids[-1:]], K[ids], V[ids]))

    with ThreadPoolExecutor(3) as pool:
        list(pool.map(serve, range(60)))


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda cache, step: make("f16"), "layer_spec"),
        (lambda cache, step: make(reader_spec(0)), "earlier one"),
        (lambda cache, step: ModelCache(FULL, 1), "list with a spec"),
        (lambda cache, step: cache.create(2, [[1, 2]]), "prompt has shape"),
        (lambda cache, step: cache.create(2, [1 << 31]), "exceeds int32"),
        (lambda cache, step: cache.create(2, [0.5]), "int32 or int64"),
        (lambda cache, step: cache.create(2, [1], marks=[(0, 1)]), "TokenMark"),
        (lambda cache, step: cache.mark(1, TokenMark(0, 1, 1 << 64)), "64 bits"),
        (lambda cache, step: cache.begin(1, 5), "ids has shape"),
        (lambda cache, step: cache.begin(1, [[1], [2]]), "ids has shape"),
        (lambda cache, step: cache.begin(Request(1, 3), [1]), "one for each"),
        (lambda cache, step: cache.read(1, 1), "has a state"),
        (lambda cache, step: step.attend(2, K[:2], V[:2], Q[:2]), "layer is 2"),
        (lambda cache, step: step.attend(0, None, None, Q[:2]), "keys"),
        (lambda cache, step: step.attend(0, K[:2], V[:2], Q[:3]), "queries"),
        (lambda cache, step: step.attend(0, K[:2], V[:2], Q[:2, :2], out=V[:2]), "memory of"),
        (lambda cache, step: step.attend_with(1, 0, K[:2], V[:2], Q[:2]), "began with"),
        (lambda cache, step: step.append(0, torch.ones(2, 2, 32).requires_grad_()), "gradients"),
        (lambda cache, step: step.state(0, 0), "no state"),
        (lambda cache, step: step.state(1, 1), "not in this step"),
        (lambda cache, step: make_fx(lambda: cache.release(1))(), "trace"),
        (lambda cache, step: make_fx(lambda: step.append(0, K[:2], V[:2]))(), "trace"),
    ],
)
def test_a_refused_call_changes_nothing(call, words):
    cache = make(FULL, state_spec(8))
    cache.create(0)
    cache.create(1)
    with cache.begin(0, [1, 2]) as step:
        with pytest.raises(ArgumentError, match=words):
            call(cache, step)
        assert_close(step.attend(0, K[:2], V[:2], Q[:2]), attention(Q[:2], K[:2], V[:2]))
        step.state(1, 0)
        step.commit()
    assert (cache.sequences, cache.length(0), cache.length(1)) == (2, 2, 0)


def test_it_cannot_be_copied():
    with pytest.raises(TypeError, match="save_prompt"):
        copy.deepcopy(make())
