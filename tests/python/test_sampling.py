"""Sampled values, in each call of attention and in transformers."""

import copy

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

import kvattn
from kvattn import View, attend
from kvattn.transformers import enable, make_cache, usage
from tiny_models import COMPACT, IDS, PADDED, enabled, generate, models

pytestmark = pytest.mark.filterwarnings("error::kvattn.transformers.FallbackWarning")

SHARE = 0.024
F32 = "kv_cache_precision=f32"
PROMPT = torch.randint(2, 96, (1, 1344), generator=torch.Generator().manual_seed(5))


def peaked(seed=0):
    """A query, keys and values. The first token has most of the weight."""
    torch.manual_seed(seed)
    q, k, v = torch.randn(1, 4, 16), torch.randn(2000, 2, 16), torch.randn(2000, 2, 16)
    q[..., 0], k[..., 0] = 4, 0
    k[0], k[0, :, 0] = 0, 10
    return q, k, v


Q, K, V = peaked()


def filled(tokens):
    cache = kvattn.DenseCache(F32, heads=2, key_dim=16, capacity=2000)
    cache.append(0, K[:tokens], V[:tokens])
    return cache


def in_a_step(method, *batch, **options):
    cache = kvattn.ModelCache([kvattn.layer_spec(F32, heads=2, key_dim=16)], bytes=1 << 22)
    cache.create(0)
    with cache.begin(0, range(1999)) as step:
        step.append(0, K[:-1], V[:-1])
        step.commit()
    with cache.begin(0, [7]) as step:
        return getattr(step, method)(*batch, 0, K[-1:], V[-1:], Q, **options)


CALLS = {
    "view": lambda **options: attend(View(K, V), 0, Q, **options),
    "cache": lambda **options: attend(filled(2000), 0, Q, **options),
    "append_and_attend": lambda **options: kvattn.append_and_attend(
        filled(1999), 0, K[-1:], V[-1:], Q, **options
    ),
    "step.attend": lambda **options: in_a_step("attend", **options),
    "step.attend_with": lambda **options: in_a_step("attend_with", 0, **options),
}


def distance(some, right):
    return float((some - right).norm() / right.norm())


@pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)
def test_each_call_samples_only_if_asked(call):
    right = torch.nn.functional.scaled_dot_product_attention(
        *(each.transpose(0, 1) for each in (Q, K, V)), enable_gqa=True
    ).transpose(0, 1)
    assert distance(call(), right) < 1e-5
    assert torch.equal(call(sample_below=0), call())
    assert 1e-3 < distance(call(sample_below=SHARE), right) < 0.05
    for bad in -0.1, 1.5, float("nan"), "0.008", True:
        with pytest.raises(kvattn.ArgumentError, match="sample_below is"):
            call(sample_below=bad)


def test_a_trace_samples_too():
    def sampled(q, k, v):
        return attend(View(k, v), 0, q, sample_below=SHARE)

    q, k, v = peaked(1)
    traced = make_fx(sampled, tracing_mode="fake")(Q, K, V)(q, k, v)
    assert torch.equal(traced, sampled(q, k, v))
    assert not torch.equal(traced, attend(View(k, v), 0, q))


def test_gradients_are_refused_before_anything_changes():
    q, cache = Q.clone().requires_grad_(), filled(1999)
    with pytest.raises(kvattn.ArgumentError, match="leave out sample_below"):
        kvattn.append_and_attend(cache, 0, K[-1:], V[-1:], q, sample_below=SHARE)
    assert cache.length(0) == 1999
    with pytest.raises(kvattn.ArgumentError, match="leave out sample_below"):
        torch.func.grad(lambda q: attend(View(K, V), 0, q, sample_below=SHARE).sum())(Q)
    assert attend(cache, 0, q, sample_below=0).requires_grad
    with torch.no_grad():
        assert torch.equal(*(attend(cache, 0, each, sample_below=SHARE) for each in (q, Q)))


def logits(model, ids=PROMPT, **arguments):
    """Those of the prompt's last token, and of one step of decoding."""
    mask = torch.ones_like(ids)
    result = generate(model, input_ids=ids, attention_mask=mask, max_new_tokens=2, **arguments)
    return torch.stack(result.logits)


def assert_sampled(ours, dense):
    assert distance(ours[0], dense[0]) < 1e-5
    assert 1e-3 < distance(ours[1], dense[1]) < 0.3


@pytest.mark.parametrize("config", [None, "u8", COMPACT])
def test_a_cache_samples_in_decoding(config):
    model = models("llama")[1]
    cache = make_cache(model, config, sample_below=SHARE)
    copied, ours = copy.deepcopy(cache), logits(model, cache=cache)
    assert_sampled(ours, logits(model, cache=make_cache(model, config)))
    assert torch.equal(logits(model, cache=copied), ours)


def test_cross_attention_samples():
    model = models("t5gemma")[1]
    ours, dense = (logits(model, cache=make_cache(model, sample_below=x)) for x in (0.05, 0))
    assert distance(ours, dense) > 1e-4


@pytest.mark.parametrize("budget", [0, 1 << 24])
def test_an_enabled_model_samples_and_keeps_its_prefixes_to_itself(budget):
    stock, model = enabled("llama", bytes=budget, sample_below=SHARE)
    dense = logits(stock)
    assert_sampled(logits(model), dense)
    logits(model)
    assert (usage(model).reused > 1200) == (budget > 0)
    assert distance(logits(model, cache=make_cache(model)), dense) < 1e-4
    enable(model, bytes=budget)
    assert distance(logits(model), dense) < 1e-4 and usage(model).reused == 0


def test_a_sampled_file_needs_a_cache_that_samples_as_much(tmp_path):
    model, path = models("llama")[1], tmp_path / "prompt.kv"
    cache = make_cache(model, COMPACT, sample_below=SHARE)
    generate(model, **PADDED, cache=cache)
    cache.save_prompt(path, row=1, model="tiny")  # with the note of its padding too
    for share in 0, SHARE / 2:
        strict = make_cache(model, COMPACT, sample_below=share)
        generate(model, input_ids=IDS[:1, :3], cache=strict, max_new_tokens=1)
        with pytest.raises(kvattn.FileError, match=f"sample_below={SHARE}"):
            strict.load_prompt(path)
        assert strict.get_seq_length() == 3
    for share in SHARE, 2 * SHARE:
        info = make_cache(model, COMPACT, sample_below=share).load_prompt(path, model="tiny")
        assert (info.model, info.length) == ("tiny", cache.get_seq_length())


def test_a_cache_goes_on_sampling_after_a_dense_file(tmp_path):
    model, path = models("llama")[1], tmp_path / "prompt.kv"
    cache = make_cache(model)
    dense = logits(model, cache=cache)
    cache.save_prompt(path)
    cache = make_cache(model, sample_below=SHARE)
    assert cache.load_prompt(path, match=PROMPT[0, :1100]).length == 1099
    assert_sampled(logits(model, cache=cache), dense)


@pytest.mark.parametrize("bad", [-0.1, 1.5, float("nan"), "0.008", True, None])
def test_a_bad_setting_is_refused_at_once(bad):
    model = copy.deepcopy(models("llama")[0])
    for call in make_cache, enable:
        with pytest.raises(kvattn.ArgumentError, match="it must be a number from 0 to 1"):
            call(model, sample_below=bad)
    assert model.config._attn_implementation == "eager"
