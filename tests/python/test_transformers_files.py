"""Prompt files of transformers' caches."""

import copy
from unittest.mock import Mock

import numpy as np
import pytest
import torch
import transformers as hf

import kvattn
from kvattn.transformers import make_cache
from kvattn.transformers._fingerprint import fingerprint
from tiny_models import (
    COMPACT,
    DECODERS,
    IDS,
    LONG,
    ONE,
    PADDED,
    SMALL,
    assert_same,
    generate,
    models,
    tokens_run,
)

pytestmark = pytest.mark.filterwarnings("error::kvattn.transformers.FallbackWarning")


@pytest.mark.parametrize("family", DECODERS)
@pytest.mark.parametrize("beams", [1, 3])
def test_a_prompt_is_copied_and_saved(family, beams, tmp_path):
    stock, model = models(family)
    ids, prompt = IDS.view(1, -1).repeat(1, 13), make_cache(model)
    with torch.no_grad():
        model(ids[:, :1160], cache=prompt)
    prompt.save_prompt(tmp_path / "prompt.kv", model=family, tokens=ids[0])
    loaded = make_cache(model)
    assert loaded.load_prompt(tmp_path / "prompt.kv", match=ids[:, :1150]).length == 1149
    right = generate(stock, input_ids=ids, num_beams=beams)
    for cache in (copy.deepcopy(prompt), loaded):
        assert_same(generate(model, input_ids=ids, num_beams=beams, cache=cache), right)
    assert prompt.get_seq_length() == 1160


@pytest.mark.parametrize("family", ["llama", "gemma3"])
@pytest.mark.parametrize("precision", ["f32", "u4", "compact4", "compact3"])
def test_a_long_prompt_loads_at_the_second_attempt(family, precision, tmp_path, monkeypatch):
    _, model = models(family)
    saved, loaded = (make_cache(model, f"kv_cache_precision={precision}") for _ in range(2))
    keys = torch.ones(1, 2, 20000, 32)
    for layer in range(2):
        saved.update(keys, keys, layer)
        saved.update(keys[:, :, :1], keys[:, :, :1], layer)  # frees what has left a window
    saved.save_prompt(tmp_path / "prompt.kv")
    load = Mock(wraps=kvattn.load_prompt)
    monkeypatch.setattr("kvattn.transformers._prompts.load_prompt", load)
    assert loaded.load_prompt(tmp_path / "prompt.kv").length == 20001
    assert load.call_count <= 2


def test_a_failed_load_leaves_the_cache_as_it_was(tmp_path):
    _, model = models("llama")
    cache = generate(model, **PADDED, cache=make_cache(model)).cache
    with pytest.raises(kvattn.FileError):
        cache.load_prompt(tmp_path / "missing.kv")
    assert cache.layers[0].keys.shape == (3, 2, 41, 32)


def save(model, path, config=None):
    cache = make_cache(model, config)
    with torch.no_grad():
        model(IDS[:1, :20], cache=cache)
    cache.save_prompt(path)


@pytest.mark.parametrize(
    "name", ["embed_tokens.weight", "layers.1.mlp.up_proj.weight", "norm.weight"]
)
def test_a_file_from_other_weights_is_refused(name, tmp_path):
    model = copy.deepcopy(models("llama")[1])
    save(model, tmp_path / "prompt.kv")
    cache = make_cache(model)
    assert cache.load_prompt(tmp_path / "prompt.kv").length == 20
    model.model.get_parameter(name).data.view(-1)[-7] += 0.05
    with pytest.raises(kvattn.FileError):
        cache.load_prompt(tmp_path / "prompt.kv")
    assert cache.get_seq_length() == 20


def test_a_file_from_other_rotary_frequencies_is_refused(tmp_path):
    _, model = models("llama")
    save(model, tmp_path / "prompt.kv")
    other = hf.LlamaForCausalLM(hf.LlamaConfig(**SMALL, rope_theta=500.0))
    other.set_attn_implementation("kvattn")
    other.load_state_dict(model.state_dict())
    with pytest.raises(kvattn.FileError):
        make_cache(other).load_prompt(tmp_path / "prompt.kv")


def test_the_same_weights_load_it_in_bfloat16(tmp_path):
    _, model = models("llama")
    save(model, tmp_path / "prompt.kv", COMPACT)
    narrow = copy.deepcopy(model).bfloat16()
    assert make_cache(narrow, COMPACT).load_prompt(tmp_path / "prompt.kv").length == 20


def test_the_fingerprints_formula_stays():
    model = torch.nn.Sequential(torch.nn.Sequential(torch.nn.Linear(70, 70, bias=False)))
    model[0][0].weight.data = torch.arange(4900.0).view(70, 70)
    assert fingerprint(model) == 8917249923210805124


def test_a_file_without_a_fingerprint_or_ids_loads(tmp_path):
    stock, model = models("llama")
    cache = make_cache(model)
    with torch.no_grad():
        model(IDS[:1, :20], cache=cache)
    kvattn.save_prompt(tmp_path / "prompt.kv", [layer.paged for layer in cache.layers])
    cache = make_cache(model)
    cache.load_prompt(tmp_path / "prompt.kv")
    with tokens_run(model) as counts:
        assert_same(generate(model, **ONE, cache=cache), generate(stock, **ONE))
    assert counts[0] == 10


def test_a_loaded_cache_knows_its_prompt(tmp_path):
    stock, model = models("llama")
    save(model, tmp_path / "prompt.kv")
    cache = make_cache(model)
    assert cache.load_prompt(tmp_path / "prompt.kv").tokens == IDS[0, :20].tolist()
    with pytest.raises(kvattn.ArgumentError, match="not the 20 ids"):
        cache.save_prompt(tmp_path / "wrong.kv", tokens=IDS[1])
    assert_same(generate(model, input_ids=IDS[1:], cache=cache), generate(stock, input_ids=IDS[1:]))


@pytest.mark.parametrize("family", ["llama", "gemma3"])
@pytest.mark.parametrize(("matching", "length"), [(None, 100), (120, 100), (80, 79), (5, 4)])
def test_a_row_keeps_its_padding(family, matching, length, tmp_path):
    _, model = models(family)
    mask = torch.ones(2, 120, dtype=torch.long)
    mask[1, :16] = mask[1, 50:55] = 0
    ids, saved, loaded = (
        LONG[:2, :120] * mask,
        make_cache(model, COMPACT),
        make_cache(model, COMPACT),
    )
    first = {"input_ids": ids[:, :100], "attention_mask": mask[:, :100], "max_new_tokens": 1}
    generate(model, **first, cache=saved)
    saved.save_prompt(tmp_path / "prompt.kv", row=1, model="tiny")
    match = None if matching is None else ids[1, :matching]
    info = loaded.load_prompt(tmp_path / "prompt.kv", model="tiny", match=match)
    length = length if length > 16 else 0
    assert (info.length, info.model, info.tokens) == (length, "tiny", ids[1, :100].tolist())
    second = {"input_ids": ids[1:], "attention_mask": mask[1:], "max_new_tokens": 1}
    with tokens_run(model) as counts:
        ours = generate(model, **second, cache=loaded).logits
    assert counts == [120 - length]
    right = generate(model, **second, cache=make_cache(model, COMPACT)).logits
    torch.testing.assert_close(ours, right, atol=0.02, rtol=0)


@torch.no_grad()
def test_hidden_tokens_of_any_ids_match_and_are_saved_again(tmp_path):
    _, model = models("llama")
    cache, mask, path = make_cache(model, COMPACT), torch.ones(1, 30), tmp_path / "prompt.kv"
    mask[:, 3:9] = 0
    model(IDS[:1, :20], attention_mask=mask[:, :20], cache=cache)
    for _ in range(2):
        cache.save_prompt(path)
        info = cache.load_prompt(path, match=IDS[0])
        assert (info.length, info.tokens) == (20, IDS[0].where(mask[0] > 0, -1)[:20].tolist())
    with tokens_run(model) as counts:
        generate(model, **ONE, attention_mask=mask, cache=cache, max_new_tokens=1)
    assert counts == [10]


@torch.no_grad()
def test_too_many_runs_of_padding_are_named(tmp_path):
    _, model = models("llama")
    cache = make_cache(model, COMPACT)
    model(LONG.view(1, -1), attention_mask=torch.arange(1200)[None] % 2, cache=cache)
    with pytest.raises(kvattn.ArgumentError, match="600 runs of padding"):
        cache.save_prompt(tmp_path / "prompt.kv")


@pytest.mark.parametrize("precision", ["f32", "u8"])
def test_a_file_with_latents_and_rotary_parts_apart_loads(precision, tmp_path):
    """As 0.2 saved an MLA model's."""
    stock, model = models("latent")
    ids = IDS.view(1, -1)
    config = f"key_cache_precision={precision}; value_cache_precision={precision}"
    theirs, layers = hf.DynamicCache(config=stock.config), []
    with torch.no_grad():
        stock(ids[:, :80], cache=theirs)
    for layer in theirs.layers:
        shape = {"key_dim": layer.keys.shape[-1], "value_dim": layer.values.shape[-1]}
        layers.append(kvattn.DenseCache(config, heads=1, **shape, capacity=80))
        layers[-1].append(0, layer.keys, layer.values)
    kvattn.save_prompt(tmp_path / "old.kv", layers, tokens=ids[0, :80].tolist())

    with pytest.raises(kvattn.FileError, match=r"Taken as a file of 0\.2.*f16"):
        make_cache(model, "f16").load_prompt(tmp_path / "old.kv")
    cache = make_cache(model, config)
    with pytest.warns(UserWarning, match="copied"):
        assert cache.load_prompt(tmp_path / "old.kv", match=ids).length == 80
        for ours, saved in zip(cache.layers, layers, strict=True):
            assert all(map(np.array_equal, ours.paged.read(0), saved.read(0)))
        result = generate(model, input_ids=ids, cache=cache)
    if precision == "f32":
        assert_same(result, generate(stock, input_ids=ids))
    cache.reset()
    generate(model, input_ids=ids, cache=cache)
    assert cache.layers[0].form.is_latent


def test_groups_that_fit_only_the_latent_keep_it_apart():
    _, model = models("latent")
    rank = model.config.kv_lora_rank
    cache = make_cache(model, f"key_cache_precision=u8; key_cache_group_size={rank}")
    with pytest.warns(UserWarning, match="copied"):
        generate(model, input_ids=IDS[:1], cache=cache)
    assert cache.layers[0].paged.key_dim == rank
