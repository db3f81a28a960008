"""Graphs that torch has traced give eager results on other inputs."""

import gc
import subprocess
import sys
from functools import partial

import numpy as np
import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.flop_counter import FlopCounterMode

import kvattn
from kvattn import Batch, Request, Selection, View, Weights, attend

pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit.*", "ignore:.*registered as constants")


def inputs(seed, tokens=9):
    torch.manual_seed(seed)
    return torch.randn(2, 4, 3, 16), torch.randn(2, 2, tokens, 16), torch.randn(2, 2, tokens, 16)


def jit(function, example):
    return torch.jit.trace(function, example, check_trace=False)


def fx(**options):
    def trace(function, example):
        module = make_fx(function, **options)(*example)
        module.graph.eliminate_dead_code()
        module.recompile()
        return module

    return trace


def export(function, example, **options):
    class Module(torch.nn.Module):
        def forward(self, q, k, v):
            return function(q, k, v)

    program = torch.export.export(Module(), example, **{"strict": False} | options)
    return program.run_decompositions({}).module()


def compiled(function, example, **options):
    torch.compiler.reset()
    module = torch.compile(function, backend="aot_eager", **options)
    module(*example)
    return module


def whole(function, example):
    return compiled(function, example, fullgraph=True)


TRACERS = {
    "jit": jit,
    "fx": fx(),
    "symbolic": fx(tracing_mode="symbolic"),
    "pre_dispatch": fx(pre_dispatch=True),
    "export": export,
}
tracers = pytest.mark.parametrize("trace", TRACERS.values(), ids=TRACERS)
with_compile = pytest.mark.parametrize(
    "trace", [*TRACERS.values(), compiled], ids=[*TRACERS, "compile"]
)


def new_cache():
    cache = kvattn.PagedCache("kv_cache_precision=f32", heads=2, key_dim=16, pages=8)
    cache.create(0)
    cache.create(1)
    return cache


def every_option(q, k, v):
    out, weights = torch.empty(2, 3, 4, 16), torch.empty(3, 1, 9)
    batch = [
        Request(0, weights=Weights(weights, [2]), parents=[-1, 0, 0]),
        Request(np.int64(1), selection=Selection(np.array([[0, 6], [1, 2], [8, -1]]))),
    ]
    options = {"sinks": q[0, :, 0, 0], "bias": k[:, :1, :3, :9], "alibi_slopes": [0.1] * 4}
    first = attend(View(k, v), batch, q, out=out.transpose(1, 2), return_lse=True, **options)
    second = attend(View(v, k), iter([1, 0]), q, window=4, softcap=2.0, return_lse=True)
    return out * 2, weights + 1, *kvattn.merge(iter([first, second]), return_lse=True)


@pytest.mark.parametrize("trace", [*TRACERS.values(), whole], ids=[*TRACERS, "compile"])
def test_attention_over_tensors(trace):
    graph = trace(every_option, inputs(0))
    torch.testing.assert_close(graph(*inputs(1)), every_option(*inputs(1)), atol=0, rtol=0)


@with_compile
def test_the_calls_on_a_cache_are_repeated_in_order(trace):
    def step(cache, q, k, v):
        kvattn.copy_sequence(View(v, k), 1, cache, 0)
        cache.truncate(1, 0)
        cache.append([0, 1], k, v)
        before = attend(cache, [0, 1], q)
        cache.erase(0, 2, 5)
        cache.keep(1, 5, [6, 8])
        cache.fork(0, 2)
        cache.reorder([0, 1], [1, 2])
        cache.release(2)
        stored = cache.read(0, 1, out=(torch.empty(4, 2, 16), torch.empty(4, 2, 16)))
        return before, attend(cache, [0, 1], q), stored[1] + 1

    cache = new_cache()
    graph = trace(lambda q, k, v: step(cache, q, k, v), inputs(0))
    for seed in (1, 2):
        torch.testing.assert_close(graph(*inputs(seed)), step(new_cache(), *inputs(seed)))


@with_compile
def test_a_graph_follows_a_cache_that_grows(trace):
    def step(cache, q, k, v):
        return kvattn.append_and_attend(cache, [0, 1], k, v, q) + cache.heads

    cache = new_cache()
    graph = trace(lambda q, k, v: step(cache, q, k, v), inputs(0, 3))
    twin = cache.clone()
    for seed in range(1, 5):
        torch.testing.assert_close(graph(*inputs(seed, 3)), step(twin, *inputs(seed, 3)))
    assert cache.length(1) == twin.length(1) >= 12


def plain(q, k, v):
    return attend(View(k, v), [0, 1], q, scale=q.shape[-1] ** -0.25)


def sized(q, k, v):
    """Its requests and options depend on the sizes."""
    length = k.shape[2]
    batch = [Request(0, position=length - 4), Request(1, end_key=length - 1)]
    first = attend(View(k, v, lengths=[length, length]), batch, q, window=length // 2)
    return first + attend(View(v, k), torch.arange(q.shape[0]), q, causal=q.shape[2] > 1)


def test_one_compiled_graph_serves_every_length():
    graph = compiled(sized, inputs(0), fullgraph=True, dynamic=True)
    with torch.compiler.set_stance("fail_on_recompile"):
        for tokens in (10, 33, 200):
            torch.testing.assert_close(graph(*inputs(1, tokens)), sized(*inputs(1, tokens)))


@pytest.mark.parametrize("strict", [False, True])
def test_an_exported_graph_serves_every_length(strict):
    keys = {2: torch.export.Dim("keys", min=5)}
    graph = export(sized, inputs(0), strict=strict, dynamic_shapes=(None, keys, keys))
    torch.testing.assert_close(graph(*inputs(1, 70)), sized(*inputs(1, 70)))


def test_a_program_compiles_whole_with_no_other_import():
    program = """
import sys, kvattn
assert "torch" not in sys.modules
import torch
call = lambda q: kvattn.attend(kvattn.View(q, q), 0, q)
q = torch.randn(5, 2, 16)
assert torch.equal(torch.compile(call, fullgraph=True, backend="eager")(q), call(q))
"""
    subprocess.run([sys.executable, "-c", program], check=True)


def test_a_saved_graph_takes_other_sizes_in_another_process(tmp_path):
    jit(plain, inputs(0)).save(f"{tmp_path}/graph.pt")
    q, k, v = (each[..., :8] for each in inputs(1, 40))
    torch.save((q[:, :, :2], k, v, plain(q[:, :, :2], k, v)), tmp_path / "case.pt")
    program = """
import torch, kvattn.torch
*inputs, right = torch.load("case.pt")
torch.testing.assert_close(torch.jit.load("graph.pt")(*inputs), right)
"""
    subprocess.run([sys.executable, "-c", program], cwd=tmp_path, check=True)


@pytest.mark.parametrize("trace", [jit, fx(), whole], ids=["jit", "fx", "compile"])
@pytest.mark.parametrize("is_traced_with_gradients", [False, True])
def test_a_graph_has_gradients(trace, is_traced_with_gradients):
    def gradients(function):
        tensors = [each.requires_grad_() for each in inputs(1)]
        return torch.autograd.grad(function(*tensors).square().sum(), tensors)

    example = tuple(each.requires_grad_(is_traced_with_gradients) for each in inputs(0))
    torch.testing.assert_close(gradients(trace(plain, example)), gradients(plain))


def packed(q, k, v):
    q, k, v = (each[0].transpose(0, 1) for each in (q, k, v))
    return attend(View(k, v), Batch(torch.tensor([0, 1, 3]), torch.tensor([0, 4, 9])), q)


@pytest.mark.parametrize("trace", [export, partial(export, strict=True), compiled])
def test_gradients_of_requests_that_tensors_describe(trace):
    tensors = tuple(each.requires_grad_() for each in inputs(0))
    sums = [each(*tensors).square().sum() for each in (trace(packed, tensors), packed)]
    torch.testing.assert_close(*(torch.autograd.grad(each, tensors) for each in sums))


@pytest.mark.parametrize("trace", [export, whole])
def test_attention_over_an_engines_pages(trace):
    sizes = {"heads": 2, "key_dim": 16, "page_size": 16}
    size = kvattn.page_bytes("kv_cache_precision=u8", **sizes)
    pages = [torch.zeros(2, n, dtype=torch.uint8) for n in (size.keys, size.values)]
    view = kvattn.paged_view("kv_cache_precision=u8", *pages, **sizes)
    view.lengths, view.tables = torch.tensor([9, 9]), torch.tensor([[1], [0]])
    graph = trace(lambda q, k, v: attend(view, [0, 1], q), inputs(0))
    q, k, v = inputs(1)
    kvattn.write(view, [0, 1], k, v)
    torch.testing.assert_close(graph(q, k, v), attend(view, [0, 1], q))


def test_vmap():
    q, k, v = inputs(0)
    mapped = torch.vmap(plain, (1, None, None))(torch.stack([q, -q], 1), k, v)
    torch.testing.assert_close(mapped, torch.stack([plain(q, k, v), plain(-q, k, v)]))
    cache = new_cache()
    with pytest.raises(kvattn.ArgumentError, match="vmap cannot"):
        torch.vmap(lambda rows: cache.append(0, rows, rows) or rows)(k.transpose(1, 2))
    assert cache.length(0) == 0


@tracers
@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda cache, q: new_cache(), "cannot make a cache"),
        (lambda cache, q: cache.clone(), "cannot clone a cache"),
        (lambda cache, q: kvattn.load_prompt("a.kv", [cache]), "cannot load a prompt"),
        (lambda cache, q: kvattn.save_prompt("none/a.kv", [cache]), "cannot save a prompt"),
        (lambda cache, q: attend(cache, [0, 1], q, out=np.empty((2, 4, 3, 16))), "out is a nd"),
    ],
)
def test_what_a_graph_cannot_repeat_is_refused(trace, call, words):
    cache = new_cache()
    with pytest.raises(kvattn.ArgumentError, match=words):
        trace(lambda q, k, v: call(cache, q), inputs(0))


def test_a_graph_without_its_cache_is_refused():
    caches = [new_cache()]
    graph = fx()(lambda q, k, v: attend(caches[0], [0, 1], q, causal=False), inputs(0))
    caches[0] = new_cache()
    gc.collect()
    with pytest.raises(kvattn.ArgumentError, match="keep the cache"):
        graph(*inputs(0))


def test_modes_that_trace_nothing_change_nothing():
    q, k, v = inputs(0)
    with FlopCounterMode(display=False), torch.device("cpu"):
        cache = new_cache()
        cache.append([0, 1], k, v)
        out = attend(cache, [0, 1], q, out=np.empty(q.shape, np.float32))
    torch.testing.assert_close(torch.from_numpy(out), attend(View(k, v), [0, 1], q))
