"""Tracing, compiling and differentiating a model that has kvattn's attention."""

import pytest
import torch
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx

import kvattn
from kvattn.transformers import FallbackWarning, make_cache
from tiny_models import IDS, LONG, PADDING, models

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
