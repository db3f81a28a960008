"""An enabled model gives stock's answers, and computes a prefix once."""

import copy
import functools
import gc
import pickle
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import transformers as hf

import kvattn
from kvattn.transformers import Usage, disable, enable, make_cache, usage
from tiny_models import IDS, LONG, ONE, PADDED, assert_same, enabled, generate, models, tokens_run

pytestmark = pytest.mark.filterwarnings("error::kvattn.transformers.FallbackWarning")

DOCUMENT = LONG[:1, :200]


def question(number, document=DOCUMENT):
    return torch.cat([document, IDS[number : number + 1, :10]], 1)


def padded(*rows):
    ids = torch.nn.utils.rnn.pad_sequence([row[0] for row in rows], True, padding_side="left")
    return {"input_ids": ids, "attention_mask": (ids > 0).long()}


def check(stock, model, **arguments):
    """Returns how many tokens were reused."""
    arguments = {"max_new_tokens": 4} | arguments
    if "input_ids" in arguments:  # or a generated 0 would count as padding
        arguments.setdefault("attention_mask", torch.ones_like(arguments["input_ids"]))
    assert_same(generate(model, **arguments), generate(stock, **arguments))
    return usage(model).reused


@pytest.mark.parametrize(
    "family",
    ["llama", "gemma2", "gpt-oss", "chunked", "shared keys", "convolutions", "recurrent", "latent"],
)
def test_prefixes_are_reused(family):
    stock, model = enabled(family)
    assert check(stock, model, input_ids=question(0)) == 0 and usage(model).obstacle is None
    assert check(stock, model, input_ids=question(1)) >= 128
    assert check(stock, model, input_ids=question(2), num_beams=3) == 3 * 200
    turn = question(0, model.generate(question(1), max_new_tokens=9))
    assert check(stock, model, input_ids=turn, do_sample=True, num_return_sequences=2) == 2 * 218


@pytest.mark.parametrize("family", ["llama", "gemma3", "chunked", "shared keys", "latent"])
def test_padded_batches(family):
    stock, model = enabled(family)
    assert check(stock, model, **PADDED, num_beams=2) == 0 and usage(model).obstacle is None
    batch = padded(question(0), question(1, LONG[1:2, :150]), question(2)[:, :205])
    check(stock, model, **batch)
    assert check(stock, model, **batch) >= 3 * 128
    assert check(stock, model, **padded(question(1), LONG[2:, :300], IDS[:1, :1])) >= 128


@pytest.mark.parametrize("family", ["llama", "gemma3"])
def test_one_padded_row(family):
    stock, model = enabled(family)
    row = {name: each[1:2] for name, each in PADDED.items()}
    check(stock, model, input_ids=row["input_ids"])  # here the padding's ids are real tokens
    assert [check(stock, model, **row) for _ in range(2)] == [0, 16]
    assert check(stock, model, input_ids=IDS[1:2, 13:]) == 16


def test_a_models_own_work_on_its_keys():
    with pytest.warns(kvattn.transformers.FallbackWarning, match="copied out"):
        stock, model = enabled("own work")
        check(stock, model, **padded(question(0), IDS[:1]))
        assert check(stock, model, input_ids=question(1)) == 200


@pytest.mark.parametrize("family", ["llama", "gemma3", "convolutions"])
def test_drafts(family):
    stock, model = enabled(family)
    ids, (_, assistant) = DOCUMENT[:, :20].repeat(1, 5), enabled("qwen3")
    right = generate(stock, input_ids=ids)
    for drafts in {"prompt_lookup_num_tokens": 4}, {"assistant_model": assistant}:
        assert_same(generate(model, input_ids=ids, **drafts), right)
    assert usage(model).reused == (0 if family == "convolutions" else 99)
    assert check(stock, model, input_ids=question(0, right.sequences)) >= 111 * (family == "llama")


@pytest.mark.parametrize("config", [None, ["f32", "f32"]])
def test_drafts_from_the_models_first_layers(config):
    pair = enabled("llama", config)
    assert [check(*pair, **ONE, assistant_early_exit=1) for _ in range(2)] == [0, 29]


@pytest.mark.parametrize("family", ["gemma3", "shared keys"])
def test_reuse_costs_a_compact_format_no_accuracy(family):
    _, model = enabled(family, "compact4")
    fresh = generate(model, input_ids=question(1), cache=make_cache(model, "compact4"))
    generate(model, input_ids=question(0))
    ours = generate(model, input_ids=question(1))
    assert usage(model).reused >= 128
    torch.testing.assert_close(ours.logits[0], fresh.logits[0], atol=0.02, rtol=0)


def test_a_configuration_for_each_layer():
    _, model = enabled("llama", ["u8", kvattn.CacheConfig(kv_cache_precision="f16")])
    for cache in None, make_cache(model, ("u8", "f16")):
        layers = generate(model, **ONE, cache=cache).cache.layers
        assert [each.paged.config.value_cache_precision for each in layers] == ["u8", "f16"]


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ({"config": ["u8"]}, "each of the model's 2 layers"),
        ({"config": "u8; value_cache_group_size=128"}, "128"),
        ({"config": 8}, "int"),
        ({"bytes": -1}, "bytes is -1"),
        ({"bytes": 1e9}, "integer"),
        ({"model": "llama"}, "can generate"),
    ],
)
def test_a_refusal_leaves_the_model_as_it_was(arguments, words):
    model = copy.deepcopy(models("llama")[0])
    with pytest.raises(kvattn.ArgumentError, match=words):
        enable(**{"model": model} | arguments)
    assert model.config._attn_implementation == "eager"
    with pytest.raises(kvattn.ArgumentError, match="not enabled"):
        usage(model)


@pytest.mark.parametrize(
    ("family", "arguments", "words"),
    [
        ("t5", PADDED | {"num_beams": 2}, "encoder"),
        ("convolutions", PADDED, "padding"),
        ("llama", ONE | {"use_cache": False}, "another kind"),
        ("llama", ONE | {"cache_implementation": "static"}, "another kind"),
        ("llama", ONE | {"output_hidden_states": True}, "output_hidden_states"),
        ("llama", ONE | {"position_ids": torch.arange(0, 60, 2)[None]}, "positions"),
        ("llama", ONE | {"attention_mask": (IDS[:1] % 5 > 0).long()}, "mask"),
        ("llama", {"inputs_embeds": torch.linspace(-1, 1, 640).view(1, 10, 64)}, "inputs_embeds"),
    ],
)
def test_what_is_not_plain_is_neither_reused_nor_kept(family, arguments, words):
    stock, model = enabled(family)
    assert check(stock, model, **arguments) == 0 and words in usage(model).obstacle
    assert check(stock, model, **ONE) == 0
    assert check(stock, model, **arguments) == 0


def test_a_wrapper_that_brings_its_own_cache():
    _, model = enabled("llama")
    prepare, own = model.prepare_inputs_for_generation, hf.DynamicCache()
    model.prepare_inputs_for_generation = functools.wraps(prepare)(
        lambda *args, **kwargs: prepare(*args, **kwargs) | {"cache": own}
    )
    model.generate(**ONE, max_new_tokens=2)
    assert own.get_seq_length() == 31 and "did not run on the cache" in usage(model).obstacle


@pytest.mark.parametrize("family", ["gemma3", "convolutions"])
def test_a_text_that_outgrows_the_budget(family):
    stock, model = enabled(family, bytes=1 << 30)
    generate(model, input_ids=DOCUMENT[:, :60], max_new_tokens=2)
    enable(model, bytes=(size := usage(model).bytes_used + 24_000))
    for length in 60, 400:
        check(stock, model, input_ids=LONG[:1, :length], max_new_tokens=9)
        now = usage(model)
        assert isinstance(now, Usage) and "budget" in now.obstacle
        assert 0 < now.bytes_used <= now.bytes == size


def test_a_prompt_that_fits_only_once_its_window_has_moved_on():
    stock, model = enabled("gemma3", bytes=1_300_000)
    document = LONG.view(1, -1).repeat(1, 2)[:, :1500]
    assert [check(stock, model, input_ids=question(i, document)) for i in range(2)] == [0, 1500]


@pytest.mark.parametrize("family", ["gemma3", "convolutions"])
def test_the_returned_cache_is_the_callers(family):
    stock, model = enabled(family)
    batch = padded(question(0), IDS[:1]) if family == "gemma3" else {"input_ids": question(0)}
    generate(model, **batch)
    first = generate(model, **batch)
    assert usage(model).reused > 0
    ids = torch.cat([first.sequences, IDS[: len(first.sequences), :5]], 1)
    right = generate(stock, input_ids=ids)
    for cache in copy.deepcopy(first.cache), first.cache:
        with tokens_run(model) as counts:
            assert_same(generate(model, input_ids=ids, cache=cache), right)
        assert counts[0] == 6


def test_a_failed_call_leaves_its_prefix_and_holds_nothing():
    stock, model = enabled("gemma3", bytes=1 << 20)
    calls = []

    def fail(module, inputs):
        calls.append(None)
        if len(calls) % 3 == 0 and len(calls) < 30:
            raise KeyboardInterrupt

    model.model.layers[1].register_forward_pre_hook(fail)
    for number in range(9):
        with pytest.raises(KeyboardInterrupt):
            generate(model, input_ids=DOCUMENT.roll(number))
    calls += [None] * 9
    assert check(stock, model, input_ids=question(0, DOCUMENT.roll(8))) == 200


def test_threads_generate_at_once():
    stock, model = enabled("gemma3")
    prompts = [question(i % 3, DOCUMENT[:, : 150 + i]) for i in range(6)]
    with ThreadPoolExecutor(3) as pool:
        results = list(pool.map(lambda ids: generate(model, input_ids=ids), prompts))
    for ids, result in zip(prompts, results, strict=True):
        assert_same(result, generate(stock, input_ids=ids))


def test_streaming_from_another_thread():
    class Streamer(list):
        put, end = list.append, lambda self: None

    stock, model = enabled("llama")
    model.generate(question(0), max_new_tokens=1)
    arguments = {"inputs": question(1), "max_new_tokens": 3, "streamer": Streamer()}
    thread = threading.Thread(target=model.generate, kwargs=arguments)
    thread.start()
    thread.join()
    streamed = torch.cat([each.view(-1) for each in arguments["streamer"]])
    assert streamed.tolist() == stock.generate(question(1), max_new_tokens=3)[0].tolist()
    assert usage(model).reused == 200


def test_the_model_stays_an_ordinary_one(tmp_path):
    stock, model = enabled("llama")
    right = generate(model, **ONE)
    model.save_pretrained(tmp_path)
    assert "kvattn" not in (tmp_path / "config.json").read_text()
    loaded = hf.AutoModelForCausalLM.from_pretrained(tmp_path)
    for other in copy.deepcopy(model), pickle.loads(pickle.dumps(model)), loaded:
        assert_same(generate(other, **ONE), right)
    enable(torch.nn.Sequential(model), "u8")
    disable(model=model)
    assert model.config._attn_implementation == "eager"
    assert type(generate(model, **ONE).cache) is hf.DynamicCache


def test_nothing_keeps_the_model_alive():
    _, model = enabled("gemma3")
    gc.collect()
    gc.disable()
    try:
        result, alive = generate(model, **ONE), weakref.ref(model)
        del model
        assert alive() is None and result.cache.get_seq_length() == 41
    finally:
        gc.enable()
