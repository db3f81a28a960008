"""Models under route_sdpa, and graphs that have kvattn's scaled_dot_product_attention."""

import contextlib
import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
import transformers
from torch.nn.functional import scaled_dot_product_attention as alias

from kvattn.torch import route_sdpa, scaled_dot_product_attention
from sdpa_calls import kept_calls, qkv

pytestmark = pytest.mark.filterwarnings(
    "ignore:.*torch.jit.*", "ignore::torch.jit.TracerWarning", "ignore:.*side effects"
)
kept = pytest.fixture(kept_calls)


@pytest.fixture(autouse=True)
def fresh():
    torch.compiler.reset()
    torch.manual_seed(0)
    with torch.no_grad():
        yield


def test_routing_nests_and_ends(kept):
    q, k, v = qkv()
    right = alias(q, k, v)
    with pytest.raises(RuntimeError, match="size"), route_sdpa():
        torch.testing.assert_close(alias(query=q, key=k, value=v), right)
        with route_sdpa(arithmetic="relaxed"):
            torch.nn.functional.scaled_dot_product_attention(q, k, v)
        scaled_dot_product_attention(q, k, v)
        alias(q, k[..., :5], v)
    alias(q, k, v)
    assert kept == ["fast", "relaxed", "fast"]


def test_each_thread_has_its_own_routing(kept):
    routing = route_sdpa()

    def routed():
        with routing:
            alias(*qkv())

    with ThreadPoolExecutor(1) as pool, routing:
        pool.submit(alias, *qkv()).result()
        assert not kept
        pool.submit(routed).result()
        alias(*qkv())
    assert len(kept) == 2


def test_training_under_routing_is_torchs(kept):
    layer = torch.nn.TransformerEncoderLayer(32, 2, 16, batch_first=True)
    tokens, gradients = torch.randn(2, 40, 32), []
    for context in (contextlib.nullcontext(), route_sdpa()):
        torch.manual_seed(1)
        with torch.enable_grad(), context:
            gradients.append(torch.autograd.grad(layer(tokens).square().sum(), layer.parameters()))
    torch.testing.assert_close(*gradients, atol=0, rtol=0)
    assert not kept


SIZES = {"hidden_size": 32, "num_attention_heads": 2, "num_hidden_layers": 2}


def padding(tokens):
    return torch.arange(tokens) < torch.tensor([[tokens], [tokens - 5]])


def bert():
    model = transformers.BertModel(transformers.BertConfig(**SIZES, vocab_size=50))
    return model, lambda tokens: (torch.randint(50, (2, tokens)), padding(tokens).long())


def vit():
    model = transformers.ViTModel(transformers.ViTConfig(**SIZES, image_size=64))
    return model, lambda _: (torch.randn(2, 3, 64, 64),)


def whisper():
    sizes = {"d_model": 48, "encoder_layers": 2, "decoder_layers": 1, "max_source_positions": 40}
    model = transformers.WhisperModel(transformers.WhisperConfig(**sizes)).encoder
    return model, lambda _: (torch.randn(2, 80, 80),)


def encoder():
    layer = torch.nn.TransformerEncoderLayer(32, 2, 16, batch_first=True)
    model = torch.nn.TransformerEncoder(layer, 2, enable_nested_tensor=False)
    return model, lambda tokens: (torch.randn(2, tokens, 32), None, ~padding(tokens))


@pytest.mark.parametrize("make", [bert, vit, whisper, encoder])
def test_a_model_gains_with_one_line(kept, make):
    model, inputs = make()
    given = inputs(40)
    right = model.eval()(*given)[0]
    with torch.device("cpu"), route_sdpa():
        torch.testing.assert_close(model(*given)[0], right)
    assert len(kept) == 2


@pytest.mark.filterwarnings("ignore:.*nested tensors")
def test_torchs_encoder_still_skips_padding(kept):
    layer = torch.nn.TransformerEncoderLayer(32, 2, 16, batch_first=True)
    model, tokens = torch.nn.TransformerEncoder(layer, 2).eval(), torch.randn(2, 1024, 32)
    right = model(tokens, None, ~padding(1024))
    with route_sdpa(), route_sdpa():
        assert torch.equal(model(tokens, src_key_padding_mask=~padding(1024)), right)
        model(tokens[:, :100])
        assert not kept
        model(tokens)
    assert len(kept) == 2
    torch.testing.assert_close(torch.jit.script(model)(tokens), model(tokens))


def small_layer():
    return torch.nn.TransformerEncoderLayer(32, 2, 16, batch_first=True).eval()


def test_subclasses_are_called_as_before_after_routing():
    class Negated(torch.nn.Module):
        def __call__(self, *args, **kwargs):
            return -super().__call__(*args, **kwargs)

    class Encoder(torch.nn.TransformerEncoder, Negated):
        def forward(self, encoder, module):
            return encoder + module

    with route_sdpa():
        pass
    assert Encoder(small_layer(), 1)(encoder=1, module=2) == -3


@pytest.mark.filterwarnings("ignore:.*nested tensors")
def test_padding_stays_zero_in_a_subclass_and_with_only_the_layers_in_eval():
    class Encoder(torch.nn.TransformerEncoder):
        def forward(self, tokens, shown):
            return super().forward(tokens, src_key_padding_mask=~shown)

    tokens, shown = torch.randn(2, 1024, 32), padding(1024)
    for model, masks in (
        (Encoder(small_layer(), 1).eval(), [shown]),
        (torch.nn.TransformerEncoder(small_layer(), 1), [None, ~shown]),
    ):
        right = model(tokens, *masks)
        with route_sdpa():
            assert torch.equal(model(tokens, *masks), right)


@pytest.mark.filterwarnings("ignore:.*nested tensors")
def test_torchs_layers_still_take_nested_tensors():
    layer = small_layer()
    nested = torch.nested.nested_tensor([torch.randn(9, 32), torch.randn(5, 32)])
    for call in (layer, lambda x: layer.self_attn(query=x, key=x, value=x)[0]):
        right = call(nested).unbind()
        with route_sdpa():
            torch.testing.assert_close(call(nested).unbind(), right)


@pytest.mark.parametrize("make", [bert, encoder])
def test_a_routed_model_compiles_to_one_graph_for_every_length(kept, make, monkeypatch):
    monkeypatch.setattr(torch.backends.mha, "_is_fastpath_enabled", False)
    model, inputs = make()
    graph = torch.compile(model.eval(), backend="aot_eager", fullgraph=True, dynamic=True)
    for tokens, stance in ((40, "default"), (9, "fail_on_recompile"), (200, "fail_on_recompile")):
        given = inputs(tokens)
        with torch.compiler.set_stance(stance), route_sdpa():
            got = graph(*given)[0]
        torch.testing.assert_close(got, model(*given)[0])
    assert len(kept) == 6


def test_code_that_the_compiler_leaves_alone_stays_eager():
    attention = small_layer().self_attn

    @torch.compiler.disable(recursive=False)
    def eager(x):
        return x + x, x - x, x * x, x.sin(), x.cos(), x.mT, x.data

    def backend(graph, _):
        graphs.append(graph)
        return graph

    graphs, tokens = [], torch.randn(2, 32, 32)
    with route_sdpa():
        got = torch.compile(lambda x: eager(x), backend=backend)(tokens)
    torch.testing.assert_close(got, eager(tokens))
    attend = torch.compiler.disable(lambda x: attention(x, x, x), recursive=False)
    torch.compile(lambda x: attend(x), backend=backend)(tokens)
    assert not graphs


class Block(torch.nn.Module):
    def __init__(self, is_routed):
        super().__init__()
        self.gain = torch.nn.Parameter(torch.ones(32))
        self.is_routed = is_routed

    def forward(self, q, k, v):
        mask = k[:, :1, None, :, 0] > 0
        if not self.is_routed:
            return scaled_dot_product_attention(q * self.gain, k, v, mask, scale=0.2) + 1
        with route_sdpa():
            return alias(q * self.gain, k, v, mask, scale=0.2) + 1


def exported(block, example, strict=False):
    queries, keys = ({2: torch.export.Dim(name, min=2)} for name in ("queries", "keys"))
    program = torch.export.export(
        block, example, dynamic_shapes=(queries, keys, keys), strict=strict
    )
    return program.module()


def compiled(block, example):
    graph = torch.compile(block, backend="aot_eager", fullgraph=True, dynamic=True)
    graph(*example)
    return graph


TRACERS = {
    "compile": compiled,
    "export": exported,
    "strict": lambda *given: exported(*given, strict=True),
    "jit": lambda *given: torch.jit.trace(*given, check_trace=False),
}


@pytest.mark.parametrize("trace", TRACERS.values(), ids=TRACERS)
@pytest.mark.parametrize("is_routed", [False, True])
def test_a_graph_attends_with_kvattn_and_has_torchs_gradients(kept, trace, is_routed):
    block = Block(is_routed)
    with torch.set_grad_enabled(trace is not compiled):
        graph = trace(block, tuple(qkv()))
    kept.clear()
    q, k, v = qkv(33, 150)
    with torch.enable_grad():
        right = block(q, k, v)
    with torch.compiler.set_stance("fail_on_recompile"):
        torch.testing.assert_close(graph(q, k, v), right)
    assert len(kept) == 1
    with torch.enable_grad():
        ours = torch.autograd.grad(graph(q, k, v).sum(), graph.parameters())
        torch.testing.assert_close(ours, torch.autograd.grad(right.sum(), block.gain))


def test_an_exported_graph_follows_autocast(kept):
    class Attention(torch.nn.Module):
        def forward(self, q, k, v):
            return scaled_dot_product_attention(q, k, v)

    q, k, v = qkv()
    graph = torch.export.export(Attention(), (q, k, v)).module()
    with torch.autocast("cpu"):
        torch.testing.assert_close(graph(q, k, v), alias(q, k, v), atol=3e-2, rtol=3e-2)
    assert len(kept) == 1


def test_a_model_exports_under_routing(kept):
    model, inputs = bert()
    with route_sdpa():
        program = torch.export.export(model.eval(), inputs(40))
    given = inputs(40)
    torch.testing.assert_close(program.module()(*given)[0], model(*given)[0])
    assert len(kept) == 2


@pytest.mark.parametrize("keys", [5, 500])
@pytest.mark.parametrize("value_dim", [8, 32])
def test_the_operator_keeps_its_promises_whoever_computes(keys, value_dim):
    q, k, v = qkv(70, keys)
    arguments = q, k, v[..., :value_dim], None, False, None, False, "exact"
    checks = "test_schema", "test_faketensor"
    torch.library.opcheck(torch.ops.kvattn.sdpa.default, arguments, test_utils=checks)


def test_the_manuals_code_runs():
    manual = Path(__file__).parents[2] / "docs" / "torch.md"
    blocks = re.findall(r"^```python\n(.*?)^```", manual.read_text(), re.DOTALL | re.MULTILINE)
    assert blocks
    with torch.enable_grad():
        exec(compile("\n".join(blocks), manual, "exec"), {})
