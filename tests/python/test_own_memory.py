"""An engine's own pages and tensors: page_bytes, paged_view, write and Batch."""

import numpy as np
import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

import kvattn
from kvattn import ArgumentError, Batch, PageBytes, PagedView, Request, View

SHAPE = {"heads": 2, "key_dim": 32, "value_dim": 64, "page_size": 32}
PAGES = 24
CONFIGS = [
    *("f32", "f16", "bf16", "u8", "s8", "u4", "s4"),
    "key_cache_precision=s8; value_cache_precision=u4; kv_cache_layout=0,2,1,3",
    "key_cache_precision=u4; key_cache_group_size=head; value_cache_layout=0,2,3,1",
]


def make_view(config, alternate=True, shape=SHAPE):
    size = kvattn.page_bytes(config, **shape)
    if alternate:
        pool = torch.full((PAGES, size.keys + size.values + size.alignment), 255, dtype=torch.uint8)
        keys, values = pool[:, : size.keys], pool[:, size.keys :]
    else:
        keys, values = (
            torch.full((PAGES, n), 255, dtype=torch.uint8) for n in (size.keys, size.values)
        )
    return kvattn.paged_view(config, keys, values if size.values else None, **shape)


def starts(counts):
    return torch.tensor([0, *np.cumsum(counts)], dtype=torch.int32)


@pytest.mark.parametrize("alternate", [False, True])
@pytest.mark.parametrize("config", CONFIGS)
def test_steps_give_a_paged_caches_bits(config, alternate):
    torch.manual_seed(0)
    view = make_view(config, alternate)
    cache = kvattn.PagedCache(config, pages=PAGES, **SHAPE)
    assert isinstance(view, PagedView) and view.config == cache.config
    assert kvattn.page_bytes(config, **SHAPE) == kvattn.page_bytes(view.config, **SHAPE)
    for sequence in range(3):
        cache.create(sequence)
    view.tables = torch.randperm(PAGES, dtype=torch.int32).view(3, -1)
    view.lengths = torch.zeros(3, dtype=torch.int32)
    for counts in [70, 0, 5], [1, 100, 1], [1, 1, 0], [33, 1, 64]:
        fused = torch.randn(sum(counts), 2, 32 + 64 + 32).bfloat16()
        keys, values, queries = fused.split([32, 64, 32], -1)
        view.lengths += torch.tensor(counts)
        batch = Batch(query_starts=starts(counts))
        kvattn.write(view=view, batch=batch, keys=keys, values=values)
        cache.append([Request(i, count) for i, count in enumerate(counts)], keys, values)
        outputs = kvattn.attend(view, batch, queries, window=90)
        assert outputs.isfinite().all()
        assert torch.equal(outputs, kvattn.attend(cache, batch, queries, window=90))
    kvattn.copy_sequence(view, 2, cache, 0)
    np.testing.assert_array_equal(cache.read(0)[1], cache.read(2)[1])


def test_a_hint_gives_keys_that_are_safe_on_a_bias():
    assert kvattn.page_bytes(**SHAPE) == PageBytes(keys=4224, values=8320, alignment=64)
    config = make_view("u8", shape=SHAPE | {"page_size": 128}).config
    assert (config.key_cache_precision, config.value_cache_precision) == ("f16", "u8")
    for refused in "compact4", "key_cache_precision=u8; key_cache_group_size=channel":
        with pytest.raises(ArgumentError, match="cannot lie in the caller's pages"):
            kvattn.page_bytes(refused, **SHAPE)


def test_values_may_lie_within_the_keys():
    view = make_view("f32; values_shared_with_keys=true", shape=SHAPE | {"value_dim": 16})
    view.lengths, view.tables = [40], [[3, 1]]
    keys, queries = torch.randn(2, 40, 2, 32)
    kvattn.write(view, 0, keys)
    wanted = kvattn.attend(View(keys, value_dim=16), 0, queries, scale=0.2)
    torch.testing.assert_close(kvattn.attend(view, 0, queries, scale=0.2), wanted)


def test_writing_to_plain_tensors():
    stored = np.zeros((2, 3, 2, 16, 8), np.float16)  # [side][page][head][token][dim]
    new = np.random.default_rng(0).standard_normal((2, 5, 2, 8), np.float32)
    kvattn.write(View(*stored, lengths=[18], tables=[[2, 0]]), 0, *new)
    wanted = np.zeros_like(stored)
    wanted[:, 2, :, 13:], wanted[:, 0, :, :2] = np.split(new.swapaxes(1, 2), [3], 2)
    np.testing.assert_array_equal(stored, wanted)
    with pytest.raises(ArgumentError, match="negative stride"):
        kvattn.write(View(*stored[:, :, :, ::-1]), 0, *new)
    stored.flags.writeable = False
    with pytest.raises(ArgumentError, match="read-only"):
        kvattn.write(View(*stored), 0, *new)


def test_a_refused_write_changes_nothing():
    view = make_view("u8")
    before = view.keys.clone(), view.values.clone()
    keys, values = torch.randn(40, 2, 32), torch.randn(40, 2, 64)
    spoiled = values.clone()
    spoiled[-1, -1, -1] = torch.nan
    for message, lengths, tables, batch, given in [
        ("set view.lengths", None, None, 0, values),
        ("set view.tables", [40], [], 0, values),
        ("NaN|nan", [40], [[0, 1]], 0, spoiled),
        ("24", [40], [[0, PAGES]], 0, values),
        ("lengths first", [39], [[0, 1]], 0, values),
        ("values", [40], [[0, 1]], 0, None),
        ("query_starts must start with 0", [40], [[0, 1]], Batch([1, 41]), values),
        ("never fall", [40, 40], [[0, 1], [2, 3]], Batch([0, 41, 40]), values),
        ("40", [40], [[0, 1]], Batch([0, 39]), values),
        ("key_starts are only for attend", [40], [[0, 1]], Batch([0, 40], [0, 40]), values),
    ]:
        view.lengths, view.tables = lengths, tables
        with pytest.raises(ArgumentError, match=message):
            kvattn.write(view, batch, keys, given)
    assert torch.equal(view.keys, before[0]) and torch.equal(view.values, before[1])
    with pytest.raises(ArgumentError, match="must be a View or a PagedView"):
        kvattn.write(kvattn.PagedCache(pages=1, **SHAPE), 0, keys, values)


def test_unfit_memory_is_refused():
    pool = torch.zeros(4, 3 * 8192, dtype=torch.uint8)
    keys, values = pool[:, :4224], pool[:, 4224:]
    for message, pair in [
        ("uint8", (keys.view(torch.float16), values)),
        ("at least 4224 bytes", (keys[:, :-1], values)),
        ("aligned", (keys, values[:, 1:])),
        ("overlap", (keys, pool[:, 64:])),
        ("4 pages", (keys, values[1:])),
        ("equally far apart", (keys.contiguous(), values)),
        ("contiguous", (keys, values[:, ::2])),
        ("follow one another", (keys[:1].expand(4, -1), values)),
        ("values is a NoneType", (keys, None)),
    ]:
        with pytest.raises(ArgumentError, match=message):
            kvattn.paged_view(None, *pair, **SHAPE)


@pytest.mark.parametrize("causal", [False, True])
def test_packed_sequences_are_as_if_apart(causal):
    torch.manual_seed(0)
    rows, tokens = [3, 0, 70, 1], [3, 9, 100, 65]
    queries = torch.randn(sum(rows), 4, 16, requires_grad=True)
    keys, values = (torch.randn(sum(tokens), 2, 16, requires_grad=True) for _ in range(2))
    options = {"causal": causal, "window": 50, "alibi_slopes": [0.1, 0.2, 0.3, 0.4]}
    batch = Batch(starts(rows), key_starts=starts(tokens))
    packed = kvattn.attend(View(keys, values), batch, queries, **options)
    parts = zip(keys.split(tokens), values.split(tokens), queries.split(rows), strict=True)
    apart = torch.cat([kvattn.attend(View(k, v), 0, q, **options) for k, v, q in parts])
    torch.testing.assert_close(packed, apart)
    gradients = [torch.autograd.grad(x.square().sum(), (queries, keys)) for x in (packed, apart)]
    torch.testing.assert_close(*gradients, atol=1e-4, rtol=1e-4)
    for wrong in starts(tokens[:3]), starts([3, 9, 100, 66]):
        with torch.no_grad(), pytest.raises(ArgumentError, match="key_starts has"):
            kvattn.attend(View(keys, values), Batch(starts(rows), wrong), queries)


def test_torch_sees_attention_over_pages_but_refuses_what_it_cannot_see():
    view = make_view("u8")
    view.lengths, view.tables = torch.tensor([9]), torch.tensor([[5]])
    keys, queries, other = torch.randn(3, 9, 2, 32)
    values = torch.randn(9, 2, 64)
    kvattn.write(view, 0, keys, values)
    graph = make_fx(lambda q: kvattn.attend(view, Batch([0, 9]), q))(queries)
    assert torch.equal(graph(other), kvattn.attend(view, 0, other))
    with pytest.raises(ArgumentError, match="write to a view"):
        make_fx(lambda k: kvattn.write(view, 0, k, values))(keys)
    with pytest.raises(ArgumentError, match="requires gradients"):
        kvattn.attend(view, 0, queries.requires_grad_())
