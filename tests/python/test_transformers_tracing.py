"""Tracing, compiling and differentiating a model that has kvattn's attention."""

import contextlib
import copy

import pytest
import torch
import transformers as hf
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx

import kvattn
from kvattn.transformers import FallbackWarning, make_cache
from sparse_models import sparse_models
from tiny_models import IDS, LONG, PADDED, PADDING, SMALL, assert_same, generate, models

pytestmark = pytest.mark.filterwarnings("error::kvattn.transformers.FallbackWarning")


def test_gradients_go_to_stock_but_not_into_a_cache():
    stock, model = models("llama")
    with pytest.warns(FallbackWarning, match="gradients"):
        ours = torch.autograd.grad(model(IDS, labels=IDS).loss, model.parameters())
    torch.testing.assert_close(
        ours, torch.autograd.grad(stock(IDS, labels=IDS).loss, stock.parameters())
    )
    with pytest.raises(kvattn.ArgumentError, match="no_grad"):
        model(IDS, cache=make_cache(model))


def test_a_compiled_model():
    stock, model = models("llama")
    with torch.no_grad():
        ours = torch.compile(model, backend="eager")(IDS, cache=make_cache(model))
        torch.testing.assert_close(ours.logits, stock(IDS).logits, atol=5e-4, rtol=0)


def compiled(model, graphs, backend="eager"):
    """It adds the code of each of its graphs to a list."""

    def record(graph, inputs):
        graphs.append(graph.code)
        return torch._dynamo.lookup_backend(backend)(graph, inputs)

    torch.compiler.reset()
    return torch.compile(model, backend=record, fullgraph=True)


@contextlib.contextmanager
def kernels_run(times):
    """Fails unless our operator runs so often, and no softmax of torch's."""
    with torch.profiler.profile() as profile:
        yield
    names = [event.name for event in profile.events()]
    assert names.count("kvattn::call") >= times and "aten::_softmax" not in names


@pytest.mark.parametrize("kind", [None, hf.DynamicCache, hf.StaticCache])
@torch.no_grad()
def test_a_decoder_compiles_whole(kind):
    stock, model = models("gemma2")
    size = {"max_cache_len": 30} if kind is hf.StaticCache else {}
    cache, graphs = kind and kind(config=model.config, **size), []
    whole, right = compiled(model, graphs), stock(IDS, attention_mask=PADDING).logits
    for first, end in [(0, 29), (29, 30)] if kind else [(0, 30)]:
        shown = PADDING[:, first:end].bool()
        ours = whole(
            IDS[:, first:end], attention_mask=PADDING[:, :end], cache=cache, use_cache=bool(kind)
        )
        torch.testing.assert_close(
            ours.logits[shown], right[:, first:end][shown], atol=5e-4, rtol=0
        )
    assert graphs and all(code.count("'attend'") == 2 for code in graphs)


def test_generate_with_a_static_cache_compiles_whole_and_not_in_each_step():
    stock, model = models("llama")[0], copy.deepcopy(models("llama")[1])
    model.forward = compiled(model.forward, graphs := [])
    assert_same(generate(model, **PADDED, cache_implementation="static"), generate(stock, **PADDED))
    assert 0 < len(graphs) <= 3 and all(code.count("'attend'") == 2 for code in graphs)


@torch.no_grad()
def test_an_encoder_compiles_whole():
    stock = hf.AutoModel.from_config(hf.BertConfig(**SMALL), attn_implementation="eager").eval()
    model = copy.deepcopy(stock)
    model.set_attn_implementation("kvattn")
    whole = compiled(model, [], "aot_eager")
    whole(IDS, attention_mask=torch.ones_like(PADDING))
    with kernels_run(2):
        ours = whole(IDS, attention_mask=PADDING)
    torch.testing.assert_close(ours[0], stock(IDS, attention_mask=PADDING)[0], atol=5e-4, rtol=0)


@torch.no_grad()
def test_a_sparse_model_compiles_whole():
    stock, model = sparse_models("minimax_m3")
    assert_right(compiled(Logits(model), []), stock, IDS, PADDING)


@torch.no_grad()
def test_our_cache_is_refused_in_a_whole_graph():
    _, model = models("llama")
    with pytest.raises(torch._dynamo.exc.Unsupported, match="kvattn's cache lies outside"):
        compiled(model, [])(IDS, cache=make_cache(model))


@torch.no_grad()
def test_a_packed_batch_compiles_whole():
    stock, model = models("llama")
    starts, positions = torch.tensor([0, 10, 30]), torch.cat([torch.arange(10), torch.arange(20)])
    inputs = {"input_ids": IDS[:1], "position_ids": positions[None]}
    ours = compiled(model, [])(**inputs, cu_seq_lens_q=starts, cu_seq_lens_k=starts)
    torch.testing.assert_close(ours[0], stock(**inputs, use_cache=False)[0], atol=5e-4, rtol=0)


def test_training_compiles_whole_with_eager_attention():
    stock, model = models("llama")
    with pytest.warns(FallbackWarning, match="gradients"):
        ours = compiled(model, [])(IDS, attention_mask=PADDING)
    torch.testing.assert_close(ours[0], stock(IDS, attention_mask=PADDING)[0])


class Logits(torch.nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, ids, mask):
        return self.model(ids, attention_mask=mask, use_cache=False).logits


def assert_right(graph, stock, ids, mask):
    shown = mask.bool()
    right = Logits(stock)(ids, mask)
    torch.testing.assert_close(graph(ids, mask)[shown], right[shown], atol=5e-4, rtol=0)


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore:.*torch.jit")
@pytest.mark.parametrize("family", ["llama", "gemma2"])
@pytest.mark.parametrize("mode", [torch.no_grad, torch.enable_grad])
def test_a_trace_serves_other_inputs(family, mode):
    stock, model = models(family)
    with mode():
        graph = torch.jit.trace(Logits(model), (IDS, torch.ones_like(IDS)))
        assert "kvattn::" in str(graph.inlined_graph)
        assert_right(graph, stock, LONG[:, :30], PADDING)
        assert_right(graph, stock, LONG[:2, :20], PADDING[:2, :20])


@pytest.mark.parametrize("family", ["llama", "gemma2"])
@torch.no_grad()
def test_make_fx(family):
    stock, model = models(family)
    graph = make_fx(Logits(model))(IDS, torch.ones_like(IDS))
    assert "kvattn" in graph.code
    assert_right(graph, stock, LONG[:, :30], PADDING)


@pytest.mark.parametrize("strict", [False, True])
def test_an_export_serves_other_sizes(strict):
    stock, model = models("gemma2")
    sizes = {0: torch.export.Dim.DYNAMIC, 1: torch.export.Dim.DYNAMIC}
    inputs = IDS, torch.ones_like(IDS)
    program = torch.export.export(Logits(model), inputs, dynamic_shapes=[sizes] * 2, strict=strict)
    assert str(program.graph).count("kvattn.call") == 2
    with torch.no_grad():
        assert_right(program.module(), stock, LONG[:2, :20], PADDING[:2, :20])


@pytest.mark.parametrize("how", ["dual", "jvp"])
@torch.no_grad()
def test_forward_mode_gradients(how):
    embeddings, direction = torch.randn(2, 3, 30, 64, generator=torch.Generator().manual_seed(5))

    def tangent(model, **more):
        def logits(inputs):
            return model(inputs_embeds=inputs, attention_mask=PADDING, **more).logits

        if how == "jvp":
            return torch.func.jvp(logits, (embeddings,), (direction,))[1]
        with forward_ad.dual_level():
            return forward_ad.unpack_dual(logits(forward_ad.make_dual(embeddings, direction)))[1]

    stock, model = models("llama")
    with pytest.warns(FallbackWarning):
        torch.testing.assert_close(tangent(model), tangent(stock))
    with pytest.raises(kvattn.ArgumentError, match="cannot trace or differentiate"):
        tangent(model, cache=make_cache(model))


@torch.no_grad()
def test_a_cache_is_not_traced():
    _, model = models("llama")
    with pytest.raises(kvattn.ArgumentError, match="cannot trace"):
        make_fx(lambda ids: model(ids, cache=make_cache(model)).logits)(IDS)
