"""A cache that is used again: for more of its text, or for another."""

import copy
import weakref

import pytest
import torch
import transformers as hf

import kvattn
from kvattn.transformers import make_cache
from tiny_models import (
    COMPACT,
    FINE,
    IDS,
    LONG,
    ONE,
    PADDED,
    PADDING,
    assert_same,
    generate,
    models,
    tokens_run,
)

pytestmark = pytest.mark.filterwarnings("error::kvattn.transformers.FallbackWarning")

EARLY_GENERATE = hf.GenerationMixin.generate


def continued(result):
    return torch.cat([result.sequences, IDS[: len(result.sequences), :5]], 1)


@pytest.mark.parametrize("family", ["llama", "gemma3", "convolutions"])
@pytest.mark.parametrize(
    "second",
    [
        {"input_ids": LONG[:1, :60]},
        {"input_ids": LONG[:2, :60]},
        {"input_ids": LONG[:1, :7]},
        {"input_ids": torch.cat([IDS[:1], LONG[:1, :30]], 1)},
        {"input_ids": LONG[:1, :60], "num_beams": 2},
        {"input_ids": LONG[:1, :60], "prefill_chunk_size": 16},
        {"inputs_embeds": torch.linspace(-9, 9, 60 * 64).sin().view(1, 60, 64)},
        ONE,
        PADDED,
        {},
    ],
    ids="longer two shorter diverging beams chunks embeddings same padded none".split(),
)
def test_another_prompt_gets_a_fresh_caches_answer(family, second):
    stock, model = models(family)
    cache, second = make_cache(model), second | {"max_new_tokens": 3}
    generate(model, **ONE, cache=cache, max_new_tokens=3)
    assert_same(generate(model, **second, cache=cache), generate(stock, **second))


@pytest.mark.parametrize("first", ["forward", "base model", "embeddings", "beams", "mask", "rows"])
def test_however_the_cache_was_filled(first):
    stock, model = models("llama")
    cache, ids = make_cache(model), LONG[:2, :60]
    with torch.no_grad():
        if first == "beams":
            ids = continued(generate(model, input_ids=IDS[:2], num_beams=3, cache=cache))
        elif first == "embeddings":
            model(inputs_embeds=model.get_input_embeddings()(IDS[:2]), cache=cache)
        elif first == "mask":
            model(ids[:, :30], attention_mask=PADDING[:2], cache=cache)
        elif first == "rows":
            model(ids[:, :30], cache=cache)
            cache.batch_select_indices(torch.tensor([1, 0]))
        else:
            (model if first == "forward" else model.model)(IDS[:2], cache=cache)
    assert_same(generate(model, input_ids=ids, cache=cache), generate(stock, input_ids=ids))


@pytest.mark.parametrize("family", ["llama", "gemma3"])
@pytest.mark.parametrize(
    "how", ["greedy", "beams", "cropped", "embeddings", "lookup", "assistant", "chunks"]
)
def test_the_same_conversation_goes_on_from_the_cache(family, how):
    stock, model = models(family)
    cache = make_cache(model)
    ids = continued(generate(model, **ONE, cache=cache))
    if how == "cropped":
        cache.crop(-20)
        ids = torch.cat([ids[:, :21], LONG[:1, :6]], 1)
    inputs = {"input_ids": ids, "num_beams": 2 if how == "beams" else 1}
    if how == "embeddings":
        inputs = {"inputs_embeds": model.get_input_embeddings()(ids).detach()}
    more = {
        "lookup": {"prompt_lookup_num_tokens": 3},
        "assistant": {"assistant_model": models("qwen3")[0]},
        "chunks": {"prefill_chunk_size": 4},
    }
    with tokens_run(model) as counts:
        ours = generate(model, **inputs, **more.get(how, {}), cache=cache)
    assert_same(ours, generate(stock, **inputs))
    assert counts[0] < 20


@torch.no_grad()
def test_rows_that_are_repeated_and_reordered_keep_their_prompts():
    stock, model = models("llama")
    cache, ids = make_cache(model), IDS[[1, 0, 0, 1]]
    model(IDS[:2, :20], cache=cache)
    cache.batch_repeat_interleave(2)
    cache.reorder_cache(torch.tensor([2, 0, 1, 3]))
    with tokens_run(model) as counts:
        assert_same(generate(model, input_ids=ids, cache=cache), generate(stock, input_ids=ids))
    assert counts[0] == 10


@torch.no_grad()
def test_a_mask_that_generate_infers_counts_too():
    stock, model = models("llama")
    cache, ids = make_cache(model), PADDED["input_ids"]
    model(ids[:, :20], cache=cache)  # which sees the padding
    ours = generate(model, input_ids=ids, cache=cache, suppress_tokens=[0])
    assert_same(ours, generate(stock, input_ids=ids, suppress_tokens=[0]))
    with tokens_run(model) as counts:
        generate(model, input_ids=continued(ours), cache=cache, max_new_tokens=1)
    assert counts == [6]


@torch.no_grad()
def test_stocks_layers_take_part_in_beams_and_in_a_refused_crop():
    stock, model = models("convolutions")
    cache = make_cache(model)
    model(IDS[:1, :20], cache=cache)
    with pytest.raises(RuntimeError, match="activate_past_recording"):
        cache.crop(-5)
    assert [cache.layers[i].get_seq_length() for i in (0, 2)] == [20, 20]
    ours = generate(model, **ONE, num_beams=2, cache=cache)
    assert_same(ours, generate(stock, **ONE, num_beams=2))


@pytest.mark.parametrize("how", ["crop", "match"])
@torch.no_grad()
def test_keys_from_a_long_text_do_not_serve_a_short_one(how, tmp_path):
    stock, model = models("longrope")
    cache, short = make_cache(model), {"input_ids": LONG[:1, :21]}
    model(LONG[:1, :50], cache=cache)
    if how == "crop":
        cache.crop(-30)
    else:
        cache.save_prompt(tmp_path / "prompt.kv")
        cache.load_prompt(tmp_path / "prompt.kv", match=short["input_ids"])
    assert_same(generate(model, **short, cache=cache), generate(stock, **short))


def test_only_the_new_ids_with_the_whole_mask():
    stock, model = models("llama")
    cache = make_cache(model)
    ids = continued(generate(model, **ONE, cache=cache))
    with pytest.raises(kvattn.ArgumentError, match="cover the cache's 41"):
        generate(model, input_ids=ids[:, 41:], attention_mask=torch.ones(1, 30), cache=cache)
    ours = generate(model, input_ids=ids[:, 41:], attention_mask=torch.ones_like(ids), cache=cache)
    torch.testing.assert_close(
        ours.logits, generate(stock, input_ids=ids).logits, atol=5e-4, rtol=0
    )


@pytest.mark.parametrize("prompt", [30, 50])
@pytest.mark.parametrize("beams", [1, 2])
def test_a_model_that_drops_its_cache_gets_ours_again(prompt, beams):
    stock, model = models("longrope")
    cache, inputs = make_cache(model), {"input_ids": LONG[:1, :prompt], "num_beams": beams}
    ours = generate(model, **inputs, cache=cache)
    assert_same(ours, generate(stock, **inputs))
    assert ours.cache is cache and cache.get_seq_length() == prompt + 11


def test_a_model_that_has_use_cache_off():
    stock, model = models("llama")
    model = copy.deepcopy(model)
    model.config.use_cache = model.generation_config.use_cache = False
    cache = make_cache(model)
    assert_same(generate(model, **ONE, cache=cache), generate(stock, **ONE))
    assert cache.get_seq_length() == 41


def test_a_generate_that_was_kept_from_before_the_first_cache():
    stock, model = models("llama")
    cache = make_cache(model)
    for ids in (IDS[:1], LONG[:1, :60]):
        ours = EARLY_GENERATE(model, ids, cache=cache, max_new_tokens=3)
        assert torch.equal(ours, stock.generate(ids, max_new_tokens=3))


def test_a_model_is_not_changed_or_kept_alive():
    model = copy.deepcopy(models("llama")[1])
    members, alive = set(vars(model)), weakref.ref(model)
    cache = make_cache(model)
    assert set(vars(model)) == members
    del model
    assert alive() is None and cache.get_seq_length() == 0


@pytest.mark.parametrize("config", [None, FINE])
@pytest.mark.parametrize("steps", [[301], [100, 100, 100, 1], [1] * 140 + [161]])
@torch.no_grad()
def test_a_recorded_window_rolls_back_as_stocks(config, steps):
    stock, model = models("gemma3")
    results = []
    for each, cache in (
        (stock, hf.DynamicCache(config=stock.config)),
        (model, make_cache(model, config)),
    ):
        each(LONG[:1, :90], cache=cache)
        cache.activate_past_recording()
        for cropped in (301, 250, 301):
            for ids in LONG[1:2, :301].split(steps if each is model else 301, 1):
                each(ids, cache=cache)
            cache.crop(-cropped)
        results.append(each(IDS[:1], cache=cache).logits)
    torch.testing.assert_close(results[1], results[0], atol=0.05 if config else 5e-4, rtol=0)
    assert cache.layers[0].paged.slack == 128  # it has given the recording's memory back


@torch.no_grad()
def test_cropping_to_a_prefix_does_not_wear_it_out():
    stock, model = models("llama")
    cache, errors = make_cache(model, COMPACT), []
    model(LONG[:1, :123], cache=cache)
    right = stock(LONG[:1, :263]).logits[:, 123:].log_softmax(-1)
    for request in range(40):
        model(LONG[1:2, request * 5 :][:, :140], cache=cache)
        cache.crop(-140)
        if request in (0, 39):
            ours = model(LONG[:1, 123:263], cache=copy.deepcopy(cache)).logits.log_softmax(-1)
            errors.append((right.exp() * (right - ours)).sum(-1).mean())
    assert 0 < errors[1] <= 1.5 * errors[0]
