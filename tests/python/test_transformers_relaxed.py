"""Relaxed arithmetic in transformers. Some CPUs compute it as `fast`, so tests watch the calls."""

import copy

import pytest
import torch
import transformers as hf

import kvattn
from kvattn.transformers import _lent, _reading, _rows, disable, enable, make_cache, usage
from tiny_models import COMPACT, IDS, LONG, PADDED, SMALL, enabled, generate, models


@pytest.fixture
def asked(monkeypatch):
    """The arithmetic of the calls of attention so far."""
    seen = set()

    def watch(owner, name):
        function = getattr(owner, name)

        def watched(*args, **options):
            seen.add((options or args[-1])["arithmetic"])
            return function(*args, **options)

        monkeypatch.setattr(owner, name, watched)

    watch(_reading, "attend")
    for name in "attend", "append_and_attend":
        watch(_rows, name)
        watch(_lent.LentRows, name)
    return seen


def assert_near(ours, right):
    assert (ours - right).norm() < 0.05 * right.norm()


def relaxed(family):
    model = copy.deepcopy(models(family)[1])
    model.set_attn_implementation("kvattn_relaxed")
    return model


@torch.no_grad()
def test_an_encoder_takes_it_by_name(asked):
    model = hf.AutoModel.from_config(hf.BertConfig(**SMALL), attn_implementation="eager").eval()
    right = model(LONG).last_hidden_state
    model.set_attn_implementation("kvattn_relaxed")
    assert_near(model(LONG).last_hidden_state, right)
    assert asked == {"relaxed"}


@pytest.mark.parametrize("family", ["llama", "latent"])
@pytest.mark.parametrize("own", [None, "fast", "relaxed"])
@pytest.mark.parametrize("named", ["fast", "relaxed"])
@torch.no_grad()
def test_a_cache_overrules_the_name(family, own, named, asked):
    stock, model = models(family)
    model = relaxed(family) if named == "relaxed" else model
    cache = copy.deepcopy(make_cache(model, arithmetic=own))
    model(LONG[:, :-1], cache=cache)
    assert_near(model(LONG[:, -1:], cache=cache).logits, stock(LONG).logits[:, -1:])
    assert asked == {own or named}


def test_an_enabled_model_keeps_its_prefixes_apart(asked):
    stock, model = enabled("llama", arithmetic="relaxed")
    prompt = {"input_ids": LONG[:1], "max_new_tokens": 1}
    for _ in range(2):
        assert_near(generate(model, **prompt).logits[0], generate(stock, **prompt).logits[0])
    assert usage(model).reused > 300 and asked == {"relaxed"}
    asked.clear()
    model.set_attn_implementation("kvattn")
    generate(model, **prompt)
    assert usage(model).reused == 0 and asked == {"fast"}
    disable(model)
    assert model.config._attn_implementation == "eager"


@pytest.mark.parametrize("source", ["cache", "name", "enable", "another model"])
def test_a_relaxed_file_needs_a_relaxed_cache(source, tmp_path):
    fast, path = models("llama")[1], tmp_path / "prompt.kv"
    model = fast if source == "cache" else relaxed("llama")
    arithmetic = "relaxed" if source == "cache" else None
    cache = make_cache(fast if source == "another model" else model, COMPACT, arithmetic=arithmetic)
    if source == "enable":
        enable(model, COMPACT, arithmetic="relaxed")
        cache = None
    cache = generate(model, **PADDED, cache=cache).cache
    model.set_attn_implementation("kvattn")  # which does not change the tokens
    cache.save_prompt(path, row=1, model="tiny")
    with pytest.raises(kvattn.FileError, match="arithmetic='relaxed'"):
        make_cache(fast, COMPACT).load_prompt(path)

    again = make_cache(fast, COMPACT, arithmetic="relaxed", sample_below=0.01)
    assert again.load_prompt(path, model="tiny").model == "tiny"
    again.save_prompt(path)
    with pytest.raises(kvattn.FileError, match="arithmetic='relaxed'"):
        make_cache(fast, COMPACT, sample_below=0.01).load_prompt(path)


def test_a_cache_that_starts_over_is_no_longer_relaxed(tmp_path):
    model, path = relaxed("llama"), tmp_path / "prompt.kv"
    cache = make_cache(model)
    generate(model, input_ids=IDS[:1], cache=cache)
    model.set_attn_implementation("kvattn")
    generate(model, input_ids=IDS[1:2], cache=cache)
    cache.save_prompt(path)
    for arithmetic in "fast", "relaxed":
        assert make_cache(model, arithmetic=arithmetic).load_prompt(path).length == 41


@pytest.mark.parametrize("bad", ["exact", "", True, ["relaxed"]])
def test_a_bad_setting_is_refused_at_once(bad):
    model = copy.deepcopy(models("llama")[0])
    for call in make_cache, enable:
        with pytest.raises(kvattn.ArgumentError, match="it must be 'fast' or 'relaxed'"):
            call(model, arithmetic=bad)
    assert model.config._attn_implementation == "eager"
