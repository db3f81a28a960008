"""Tiny random models give the tokens and logits of stock's eager attention."""

import copy
import pickle

import pytest
import torch
import transformers as hf

import kvattn
from kvattn.transformers import FallbackWarning, make_cache
from tiny_models import DECODERS, IDS, ONE, PADDED, SLIDING, assert_same, generate, models

pytestmark = pytest.mark.filterwarnings("error::kvattn.transformers.FallbackWarning")


@pytest.mark.parametrize("family", [*DECODERS, "t5", "t5gemma", "chunked", "shared keys", "latent"])
@pytest.mark.parametrize(
    "arguments",
    [
        ONE,
        PADDED,
        PADDED | {"do_sample": True, "num_return_sequences": 2},
        PADDED | {"num_beams": 3},
        {"input_ids": IDS[:1, :6].repeat(1, 5), "prompt_lookup_num_tokens": 4},
    ],
    ids=["greedy", "padded", "sampled", "beams", "lookup"],
)
def test_generate(family, arguments):
    stock, model = models(family)
    assert_same(generate(model, **arguments, cache=make_cache(model)), generate(stock, **arguments))


@pytest.mark.parametrize("family", ["llama", "gpt-oss", "t5"])
@pytest.mark.parametrize("cache", [{}, {"cache_implementation": "static"}, {"use_cache": False}])
def test_stock_caches_are_read_in_place(family, cache):
    stock, model = models(family)
    assert_same(generate(model, **PADDED, **cache), generate(stock, **PADDED))


def test_beams_are_forks_and_windows_free_pages(tmp_path):
    _, model = models("gemma3")
    cache = make_cache(model)
    generate(model, input_ids=IDS.view(1, -1).repeat(1, 8), num_beams=4, cache=cache)
    sliding, full = (layer.paged for layer in cache.layers)
    assert full.shared_pages >= 11 and sliding.pages - sliding.free_pages <= 7
    with pytest.raises(kvattn.ArgumentError, match="sliding layer"):
        cache.crop(-400)
    assert [layer.get_seq_length() for layer in cache.layers] == [731, 731]
    with pytest.raises(kvattn.ArgumentError, match="beam search"):
        cache.save_prompt(tmp_path / "prompt.kv")


def test_stored_keys_read_as_stock_ones_and_are_not_written():
    stock, model = models("gemma3")
    cache = generate(model, **ONE, cache=make_cache(model)).cache
    for ours, theirs in zip(cache.layers, generate(stock, **ONE).cache.layers, strict=True):
        torch.testing.assert_close(ours.values + 0, theirs.values, atol=1e-4, rtol=0)
    keys = cache.layers[1].keys
    with pytest.raises(kvattn.ArgumentError, match="in place"):
        keys.zero_()
    with pytest.raises(kvattn.ArgumentError, match="in place"):
        keys[:, :, :5] = 0
    with pytest.raises(kvattn.ArgumentError, match="replaced"):
        cache.layers[1].keys = keys
    assert torch.equal(pickle.loads(pickle.dumps(cache.layers[1].keys)), cache.layers[1].keys)
    cache.crop(-1)
    with torch.no_grad():
        model(IDS[:1], cache=cache)
    with pytest.raises(kvattn.ArgumentError, match="cropped"):
        keys.sum()


def test_layers_without_attention_stay_stock(tmp_path):
    stock, model = models("convolutions")
    cache = make_cache(model)
    assert_same(generate(model, **PADDED, cache=cache), generate(stock, **PADDED))
    with pytest.raises(kvattn.ArgumentError, match="cannot hold a LinearAttentionLayer"):
        cache.save_prompt(tmp_path / "prompt.kv")


@pytest.mark.parametrize(
    ("family", "arguments", "words"),
    [("own work", {}, "copied out"), ("gpt-oss", {"output_attentions": True}, "output_attentions")],
)
def test_what_it_cannot_do_goes_to_stock_with_one_warning(family, arguments, words):
    stock, model = models(family)
    with pytest.warns(FallbackWarning, match=words) as caught:
        ours = generate(model, **PADDED, **arguments, cache=make_cache(model))
    assert len({str(each.message) for each in caught}) == 1
    assert_same(ours, generate(stock, **PADDED, **arguments))


@pytest.mark.parametrize("name", ["token_type_ids", "novelty"])
@torch.no_grad()
def test_an_argument_that_eager_attention_does_not_read_is_harmless(name):
    stock, model = models("llama")
    ours = model(IDS, **{name: IDS}, cache=make_cache(model))
    torch.testing.assert_close(ours.logits, stock(IDS).logits, atol=5e-4, rtol=0)


def by_name(module, query, key, value, mask, gain=1, **others):
    return query * gain, None


def among_the_others(module, query, key, value, mask, **others):
    return query * others.get("gain", 1), None


@pytest.mark.parametrize("eager", [by_name, among_the_others])
def test_an_argument_that_it_reads_is_not_ignored(eager, monkeypatch):
    monkeypatch.setitem(globals(), "eager_attention_forward", eager)
    module, q = type("Attention", (torch.nn.Module,), {})(), torch.ones(1, 2, 2, 16)
    attention = hf.AttentionInterface()["kvattn"]
    with pytest.warns(FallbackWarning, match="`gain`"):
        assert torch.equal(attention(module, q, q, q, None, gain=3)[0], 3 * q)


def gemma4_assistant(attention):
    torch.manual_seed(3)
    text = SLIDING | {"num_kv_shared_layers": 2, "global_head_dim": 64}
    text |= {"hidden_size_per_layer_input": 0, "vocab_size_per_layer_input": 0}
    config = hf.Gemma4AssistantConfig(
        text_config=hf.Gemma4TextConfig(**text), backbone_hidden_size=64
    )
    return hf.AutoModelForCausalLM.from_config(config, attn_implementation=attention).eval()


def test_gemma4s_assistant_reads_the_cache_in_place():
    results, drafts = [], {"eager": [], "kvattn": []}
    for model, attention in zip(models("shared keys"), drafts, strict=True):
        assistant, seen = gemma4_assistant(attention), drafts[attention]
        assistant.generation_config.num_assistant_tokens = 4
        assistant.register_forward_hook(lambda _, __, out, seen=seen: seen.append(out.logits))
        cache = make_cache(model) if attention == "kvattn" else None
        results.append(generate(model, **ONE, assistant_model=assistant, cache=cache))
    assert_same(results[1], results[0])
    assert drafts["eager"]
    torch.testing.assert_close(drafts["kvattn"], drafts["eager"], atol=5e-4, rtol=0)


def test_generate_batch_is_refused_on_another_device():
    model = copy.deepcopy(models("llama")[1]).to("meta")
    with pytest.raises(ValueError, match="kvattn is not supported for continuous batching"):
        model.generate_batch(IDS.tolist(), hf.GenerationConfig(max_new_tokens=2))
