"""vLLM's own attention layers on kvattn, without an engine, and what is refused at start-up."""

import ast
import logging
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import vllm
from expected import SMOL
from vllm.config import KVTransferConfig, set_current_vllm_config
from vllm.engine.arg_utils import EngineArgs
from vllm.model_executor.layers.attention import Attention, ChunkedLocalAttention
from vllm.model_executor.layers.attention.rswa_attention import RSWAAttention
from vllm.v1.attention.backend import CommonAttentionMetadata
from vllm.v1.attention.backends.cpu_attn import CPUAttentionBackendImpl
from vllm.v1.attention.backends.registry import AttentionBackendEnum
from vllm_layer import Driver

import kvattn
from kvattn.vllm import log, register

HEADS, KV_HEADS, DIM, SCALE = 4, 2, 64, 0.2
SLOPES = [0.5, 0.1, 0.02, 0.0]


@contextmanager
def configured(**settings):
    usual = {"dtype": "float32", "enforce_eager": True, "block_size": 32}
    config = EngineArgs(str(SMOL), **usual | settings).create_engine_config()
    with set_current_vllm_config(config):
        yield config


def make_layer(config, kind=Attention, prefix="layers.0.attn", **options):
    sizes = {"num_heads": HEADS, "head_size": DIM, "scale": SCALE, "num_kv_heads": KV_HEADS}
    return kind(**sizes, cache_config=config.cache_config, prefix=prefix, **options)


def reference(queries, keys, values, options):
    keys, values = (each.repeat_interleave(HEADS // KV_HEADS, dim=1) for each in (keys, values))
    scores = torch.einsum("qhd,khd->hqk", queries, keys) * SCALE
    key = torch.arange(len(keys))
    query = key[:, None]
    if cap := options.get("logits_soft_cap"):
        scores = cap * torch.tanh(scores / cap)
    scores += torch.tensor(options.get("alibi_slopes", [0] * HEADS))[:, None, None] * (key - query)
    chunk = options.get("attention_chunk_size", 1000)
    sees = (key <= query) & (key > query - options.get("per_layer_sliding_window", 1000))
    scores.masked_fill_(~(sees & (key // chunk == query // chunk)), -torch.inf)
    sinks = options.get("sinks", torch.full((HEADS,), -torch.inf)).float()
    weights = torch.cat([scores, sinks[:, None, None].expand(-1, len(keys), 1)], -1).softmax(-1)
    return torch.einsum("hqk,khd->qhd", weights[..., :-1], values)


def sinks(dtype):
    return torch.nn.Parameter(torch.tensor([2, -1, 0, 4], dtype=dtype))


@pytest.mark.parametrize(
    "options, block_size",
    [
        ({}, 96),
        ({"sinks": sinks(torch.bfloat16), "per_layer_sliding_window": 40}, 32),
        ({"sinks": sinks(torch.float16), "alibi_slopes": SLOPES, "logits_soft_cap": 2.0}, 32),
        ({"head_size_v": 32}, 16),
        ({"kind": ChunkedLocalAttention, "attention_chunk_size": 64}, 32),
    ],
)
@torch.no_grad()
def test_a_layer_in_steps(options, block_size):
    register("f32")
    with configured(block_size=block_size) as config:
        driver = Driver(config, make_layer(config, **options), sequences=2, tokens=200)
    queries, keys = torch.randn(2, 200, HEADS, DIM), torch.randn(2, 200, KV_HEADS, DIM)
    values = torch.randn(2, 200, KV_HEADS, options.get("head_size_v", DIM))
    expected = torch.stack(
        [reference(*each, options) for each in zip(queries, keys, values, strict=True)]
    )
    for lengths, counts in [([150, 3], [150, 3]), ([151, 199], [1, 196]), ([152, 200], [1, 1])]:

        def rows(tensor, lengths=lengths, counts=counts):
            parts = zip(tensor, lengths, counts, strict=True)
            return torch.cat([each[end - count : end] for each, end, count in parts])

        out = driver.step(lengths, counts)(rows(queries), rows(keys), rows(values))
        torch.testing.assert_close(out, rows(expected), atol=1e-5, rtol=0)


@torch.no_grad()
def test_a_layer_that_shares_anothers_cache_writes_nothing():
    register("f32")
    with configured() as config:
        owner = Driver(config, make_layer(config), 1, 50)
        shares = {"prefix": "layers.1.attn", "kv_sharing_target_layer_name": "layers.0.attn"}
        reader = Driver(config, make_layer(config, **shares), 1, 50)
    reader.layer.kv_cache = owner.layer.kv_cache
    queries, (keys, values) = torch.randn(50, HEADS, DIM), torch.randn(2, 50, KV_HEADS, DIM)
    expected = owner.step([50], [50])(queries, keys, values)
    assert torch.equal(reader.step([50], [50])(queries, values, keys), expected)


def method_of_gemma_4(name):
    """Its module cannot be imported without torchvision."""
    path = Path(vllm.__file__).parent / "model_executor/models/gemma4_mm.py"
    nodes = [n for n in ast.walk(ast.parse(path.read_text())) if getattr(n, "name", "") == name]
    scope = {}
    exec(compile(ast.Module(nodes, []), path, "exec"), scope)
    return scope[name]


@pytest.mark.parametrize("is_full_layer", [False, True])
@torch.no_grad()
def test_gemma_4_keeps_images_causal_in_its_full_layers(monkeypatch, is_full_layer):
    """The model takes the spans out of those layers' metadata, by the field's name."""
    register("f32")
    with configured() as config:
        driver = Driver(config, make_layer(config, prefix="model.layers.0.attn"), 1, 50)
    with_image = partial(CommonAttentionMetadata, mm_req_doc_ranges={0: [(10, 29)]})
    monkeypatch.setattr("vllm_layer.CommonAttentionMetadata", with_image)
    model = SimpleNamespace(_full_attn_layer_idxs={0 if is_full_layer else 1})
    clear = method_of_gemma_4("_clear_mm_prefix_for_full_attn_layers")
    driver.layer.register_forward_pre_hook(lambda *_: clear(model))
    queries, (keys, values) = torch.randn(50, HEADS, DIM), torch.randn(2, 50, KV_HEADS, DIM)
    expected = reference(queries, keys, values, {})
    if not is_full_layer:
        for row in range(10, 30):  # each sees what the image's last token sees
            expected[row] = reference(queries[[row] * 30], keys[:30], values[:30], {})[-1]
    out = driver.step([50], [50])(queries, keys, values)
    torch.testing.assert_close(out, expected, atol=1e-5, rtol=0)


CONNECTOR = KVTransferConfig(kv_connector="ExampleConnector", kv_role="kv_both")


@pytest.mark.parametrize(
    "settings, options, name",
    [
        ({"kv_cache_dtype": "fp8"}, {}, "kv_cache_dtype is fp8"),
        ({"kv_cache_dtype_skip_layers": ["0"]}, {}, "skip-layers"),
        ({"kv_transfer_config": CONNECTOR}, {}, "KV connector"),
        ({"block_size": 24}, {}, "block size is 24"),
        ({}, {"dual_chunk_attention_config": {}}, "dual_chunk_attention_config"),
        ({}, {"kind": RSWAAttention, "rswa_window": 64}, "RSWA"),
    ],
)
def test_what_it_cannot_serve_is_refused_by_name(settings, options, name):
    register("f32")
    with configured(**settings) as config, pytest.raises(kvattn.ArgumentError, match=name):
        Driver(config, make_layer(config, **options), 1, 50)


def test_mla_is_left_to_vllm_with_one_line(caplog, monkeypatch):
    register("f32")
    monkeypatch.setattr(log, "handlers", [caplog.handler])
    monkeypatch.setattr(log, "propagate", False)
    assert AttentionBackendEnum.CPU_MLA.get_class().__module__.startswith("vllm.")
    (record,) = caplog.records
    assert record.levelno == logging.WARNING and "MLA" in record.message


def test_a_hook_with_a_new_argument_is_refused(monkeypatch):
    def update(self, layer, key, value, kv_cache, slot_mapping, rotation):
        pass

    monkeypatch.setattr(CPUAttentionBackendImpl, "do_kv_cache_update", update)
    with pytest.raises(kvattn.Error, match="hooks of vLLM .*do_kv_cache_update takes .*rotation"):
        register("f32")
