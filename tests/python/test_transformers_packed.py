"""Sequences that lie end to end: packed batches, and transformers' continuous batching."""

import contextlib
import copy
import itertools

import pytest
import torch
import transformers as hf
from torch.fx.experimental.proxy_tensor import make_fx

import kvattn
from kvattn.transformers import FallbackWarning, _masks, _packing, disable, make_cache
from sparse_models import sparse_models
from tiny_models import COMPACT, IDS, LONG, SMALL, enabled, models

pytestmark = pytest.mark.filterwarnings("error::kvattn.transformers.FallbackWarning")

LENGTHS = [17, 1, 12, 25, 5]  # also two rows of 30
TEXTS = LONG[0, :60].split(LENGTHS)
STARTS = torch.tensor([0, *itertools.accumulate(LENGTHS)], dtype=torch.int32)
POSITIONS = torch.cat([torch.arange(length) for length in LENGTHS])
BY_STARTS = {"cu_seq_lens_q": STARTS, "cu_seq_lens_k": STARTS, "max_length_q": 25}


def packed(rows=1):
    return {"input_ids": LONG[0, :60].view(rows, -1), "position_ids": POSITIONS.view(rows, -1)}


def assert_as_if_apart(outputs, stock):
    apart = torch.cat([stock(text[None])[0][0] for text in TEXTS])
    torch.testing.assert_close(outputs[0].flatten(0, 1), apart, atol=5e-4, rtol=0)


@contextlib.contextmanager
def without_arrays():
    """A mask for all queries and keys, or a copy of all pages, would cost more than attention."""
    with pytest.MonkeyPatch.context() as patch:
        patch.delattr(_masks.stock, "sdpa_mask")
        patch.delattr(_packing.Paged, "compute")
        yield


def encoder(family):
    config = hf.BertConfig(**SMALL)
    if family == "windows":
        special = {f"{name}_token_id": 1 for name in ("cls", "sep")}
        config = hf.ModernBertConfig(**SMALL | special | {"head_dim": 16}, local_attention=8)
    stock = hf.AutoModel.from_config(config, attn_implementation="eager").eval()
    model = copy.deepcopy(stock)
    model.set_attn_implementation("kvattn")
    return stock, model


@pytest.mark.parametrize("family", ["llama", "gemma2", "gpt-oss", "latent", "own work"])
@pytest.mark.parametrize("rows", [1, 2])
@pytest.mark.parametrize("how", [{"use_cache": False}, BY_STARTS, BY_STARTS | {"use_cache": False}])
@torch.no_grad()
def test_a_packed_batch_makes_no_array(family, rows, how):
    stock, model = models(family)
    with without_arrays():
        outputs = model(**packed(rows), **how)
    assert_as_if_apart(outputs, stock)


@pytest.mark.parametrize("family", ["bert", "windows"])
@torch.no_grad()
def test_a_packed_encoder(family):
    stock, model = encoder(family)
    with without_arrays():
        outputs = model(**packed(), **BY_STARTS)
    assert_as_if_apart(outputs, stock)


@torch.no_grad()
def test_the_starts_of_a_text_do_not_apply_to_its_images():
    vision = hf.CLIPVisionConfig(**{name: SMALL[name] for name in list(SMALL)[1:5]}, image_size=64)
    config = hf.LlavaConfig(
        vision_config=vision, text_config=hf.LlamaConfig(**SMALL), image_token_index=1
    )
    model = hf.AutoModel.from_config(config, attn_implementation="kvattn").eval()
    inputs = packed() | {"pixel_values": torch.randn(1, 3, 64, 64), "use_cache": False}
    inputs["input_ids"] = inputs["input_ids"].index_fill(1, torch.arange(4), 1)
    assert torch.equal(model(**inputs, **BY_STARTS)[0], model(**inputs)[0])


@pytest.mark.parametrize("family", ["llama", "gemma2", "latent"])
@pytest.mark.parametrize("config", [None, COMPACT])
@torch.no_grad()
def test_a_packed_batch_fills_our_cache(family, config):
    stock, model = models(family)
    cache = make_cache(model, config)
    assert_as_if_apart(model(**packed(), **BY_STARTS, cache=cache), stock)
    assert cache.get_seq_length() == 60


@torch.no_grad()
def test_starts_limit_any_other_mask():
    stock, model = models("chunked")
    assert_as_if_apart(model(**packed(), use_cache=False), stock)
    stock, model = models("llama")
    causal = torch.ones(1, 1, 60, 60, dtype=torch.bool).tril()
    assert_as_if_apart(model(**packed(), **BY_STARTS, attention_mask=causal), stock)
    shown = (torch.arange(60) != 20)[None]
    ours = model(**packed(), **BY_STARTS, attention_mask=shown).logits[0, 21:30]
    right = stock(TEXTS[2][None], attention_mask=shown[:, 18:30]).logits[0, 3:]
    torch.testing.assert_close(ours, right, atol=5e-4, rtol=0)


@pytest.mark.parametrize("rows", [1, 2])
@torch.no_grad()
def test_chunks_count_from_the_start_of_each_text(rows):
    stock, model = models("chunked")
    mask = torch.ones(rows, 60 // rows)
    for how in {}, {"use_cache": False}, {"attention_mask": mask}, {"cache": make_cache(model)}:
        assert_as_if_apart(model(**packed(rows), **BY_STARTS, **how), stock)
    mask[0, :3] = 0
    ours = model(**packed(rows), **BY_STARTS, attention_mask=mask).logits.flatten(0, 1)
    right = torch.cat([stock(text[None]).logits[0] for text in (TEXTS[0][3:], *TEXTS[1:])])
    torch.testing.assert_close(ours[3:], right, atol=5e-4, rtol=0)
    with pytest.raises(kvattn.ArgumentError, match="chunked attention takes"):
        make_fx(lambda: model(**packed(rows), **BY_STARTS).logits)()


@torch.no_grad()
def test_layers_that_would_mix_the_texts_are_refused():
    for _, model in models("convolutions"), sparse_models("glm5_next"):
        with pytest.raises(kvattn.ArgumentError, match="layers do not keep packed sequences apart"):
            model(**packed(), **BY_STARTS)


@torch.no_grad()
def test_the_starts_of_keys_alone_are_refused():
    with pytest.raises(kvattn.ArgumentError, match="needs `cu_seq_lens_q`"):
        models("llama")[1](**packed(), cu_seq_lens_k=STARTS)


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore:.*torch.jit")
@pytest.mark.parametrize("how", ["compile", "export", "trace"])
@torch.no_grad()
def test_a_graph_checks_the_starts_that_it_is_given(how):
    stock, model = models("llama")

    class Packed(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.model = model

        def forward(self, starts):
            return (self.model(**packed(), cu_seq_lens_q=starts, cu_seq_lens_k=starts).logits,)

    graph = {
        "compile": lambda: torch.compile(Packed(), backend="aot_eager", fullgraph=True),
        "export": lambda: torch.export.export(Packed(), (STARTS,)).module(),
        "trace": lambda: torch.jit.trace(Packed(), STARTS),
    }[how]()
    assert_as_if_apart(graph(STARTS), stock)
    with pytest.raises((kvattn.ArgumentError, RuntimeError), match="it must go from 0 to the 60"):
        graph(STARTS.clamp(max=59))


@torch.no_grad()
def test_an_indexer_must_know_of_the_starts():
    for family in "minimax_m3", "kolibri1_1", "deepseek_v4":
        with pytest.raises(kvattn.ArgumentError, match="does not keep packed sequences apart"):
            sparse_models(family)[1](**packed(), **BY_STARTS)
    stock, model = sparse_models("deepseek_v32")
    assert_as_if_apart(model(**packed(), **BY_STARTS), stock)


@pytest.mark.parametrize("how", [{"use_cache": False}, BY_STARTS])
def test_eager_attention_keeps_sequences_apart_too(how):
    stock, model = models("gemma2")
    with pytest.warns(FallbackWarning, match="gradients"):
        assert_as_if_apart(model(**packed(), **how), stock)


@pytest.mark.parametrize(
    "bad", [[0, 30], [0, 61], [1, 60], [0, 40, 20, 60], [0.0, 60.0], [[0, 60]], [0], [0, 5, 60]]
)
@torch.no_grad()
def test_bad_starts_are_refused(bad):
    with pytest.raises(kvattn.ArgumentError, match="cu_seq_lens_k"):
        models("llama")[1](**packed(), cu_seq_lens_q=STARTS, cu_seq_lens_k=torch.tensor(bad))


PROMPTS = [LONG[0, :70], LONG[1, :3], LONG[2, :41], LONG[0, :55], IDS[0], LONG[1, :1]]


def batch_of(model, is_kept=False, **settings):
    """Its prompts are cut into chunks, wait for room and share a prefix."""
    config = {"page_size": 16, "num_blocks": 14, "max_batch_tokens": 32, "return_logprobs": True}
    results = model.generate_batch(
        [prompt.tolist() for prompt in PROMPTS],
        hf.GenerationConfig(max_new_tokens=6, do_sample=False, eos_token_id=-1),
        hf.ContinuousBatchingConfig(**config | settings),
        persistent_manager=is_kept,
    )
    assert [each.error for each in results.values()] == [None] * len(PROMPTS)
    return list(results.values())


@torch.no_grad()
def assert_as_if_alone(results, stock):
    for result in results:
        tokens = result.generated_tokens
        logits = stock(torch.tensor([result.prompt_ids + tokens])).logits[0, -7:-1]
        best = logits.log_softmax(1).max(1)
        assert best.indices.tolist() == tokens
        torch.testing.assert_close(torch.tensor(result.logprobs), best.values, atol=5e-4, rtol=0)


@pytest.mark.parametrize("family", ["llama", "gemma2", "gpt-oss", "latent"])
def test_generate_batch_makes_no_array_and_reads_pages_in_place(family):
    stock, model = models(family)
    with without_arrays():
        results = batch_of(model)
    assert_as_if_alone(results, stock)
    assert model.config._attn_implementation == "kvattn"


@pytest.mark.parametrize("page_size", [4, 24])
def test_generate_batch_with_pages_that_no_view_takes(page_size):
    stock, model = models("llama")
    assert_as_if_alone(batch_of(model, page_size=page_size, num_blocks=40), stock)


def test_generate_batch_with_a_model_that_works_on_its_values():
    stock, model = models("own work")
    assert_as_if_alone(batch_of(model), stock)


def test_generate_batch_with_eager_attention_taking_over():
    stock, model = (copy.deepcopy(each).double() for each in models("gemma2"))
    with pytest.warns(FallbackWarning, match="float64"):
        results = batch_of(model)
    assert_as_if_alone(results, stock.float())


@pytest.mark.parametrize("family", ["llama", "gemma3"])
def test_a_persistent_manager_follows_the_attention_of_its_model(family):
    stock, model = enabled(family)
    try:
        assert_as_if_alone(batch_of(model, is_kept=True), stock)
        disable(model)
        assert_as_if_alone(batch_of(model, is_kept=True), stock)
        for name in "sdpa", "kvattn":
            model.set_attn_implementation(name)
            assert_as_if_alone(batch_of(model, is_kept=True), stock)
    finally:
        model.destroy_cached_continuous_batching_manager()


def test_generate_batch_says_that_it_has_its_own_cache():
    stock, model = enabled("llama", "u8")
    with pytest.warns(FallbackWarning, match="its own cache"):
        assert_as_if_alone(batch_of(model), stock)
    assert_as_if_alone(batch_of(stock), stock)
