"""The parts of the vLLM plug-in that need no vLLM. tests/vllm has the others."""

import importlib.metadata
import os
import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch

import kvattn
from kvattn.vllm import _release, config_for, read_setting
from kvattn.vllm._pages import Format, Pages, page_size_for, page_tables
from kvattn.vllm._step import Step, attend_packed, attend_paged

HEADS, KV_HEADS, DIM = 4, 2, 64
PER_TOKEN_U8 = "u8; key_cache_precision=u8"


def make_pages(setting="f32", block_size=32, blocks=12, padding=0):
    """Blocks as vLLM makes them, full of what another layer may have left there."""
    form = Format(read_setting(setting), KV_HEADS, DIM, DIM)
    size = block_size * form.token_bytes
    memory = torch.full((blocks, size + padding), 0xFF, dtype=torch.uint8)
    shaped = memory[:, :size].view(blocks, 1, block_size, -1).view(torch.bfloat16)
    return Pages("layer", form, shaped)


class Requests:
    """Sequences whose blocks are scattered, and of which a step has the last `counts` tokens."""

    def __init__(self, pages, lengths, counts):
        torch.manual_seed(0)
        self.pages, self.counts = pages, counts
        blocks, _, size, _ = pages.blocks.shape
        tables = torch.randperm(blocks, dtype=torch.int32).view(len(lengths), -1)
        self.keys = [torch.randn(n, KV_HEADS, DIM) for n in lengths]
        self.values = [torch.randn(n, KV_HEADS, DIM) for n in lengths]
        self.queries = [torch.randn(n, HEADS, DIM) for n in counts]
        self.slots = [
            (table.long()[:, None] * size + torch.arange(size)).flatten()[:n]
            for table, n in zip(tables, lengths, strict=True)
        ]
        starts = torch.tensor([0, *counts]).cumsum(0).int()
        lengths = torch.tensor(lengths, dtype=torch.int32)
        self.step = Step(starts, lengths, page_tables(tables, size), torch.empty(0), True, {})

    def store(self):
        self.pages.store(torch.cat(self.keys), torch.cat(self.values), torch.cat(self.slots))

    def attend(self, window=None):
        queries = torch.cat([*self.queries, torch.full((3, HEADS, DIM), torch.nan)])  # padding
        out = torch.zeros_like(queries)
        attend_paged(self.pages.view, self.step, queries, out, window, {})
        return out[:-3].split(self.counts)

    def check(self, sees, window=None, tolerance=1e-5):
        """`sees` takes a request's number, and the positions of its queries and of its keys."""
        for i, out in enumerate(self.attend(window)):
            key = torch.arange(len(self.keys[i]))
            mask = sees(i, key[len(key) - len(out) :, None], key)
            expected = reference(self.queries[i], self.keys[i], self.values[i], mask)
            assert (out - expected).norm() <= tolerance * expected.norm()


def reference(queries, keys, values, mask):
    tensors = (each.double().transpose(0, 1) for each in (queries, keys, values))
    out = torch.nn.functional.scaled_dot_product_attention(*tensors, mask, enable_gqa=True)
    return out.transpose(0, 1)


def causal(_, query, key):
    return key <= query


@pytest.mark.parametrize(
    "setting, tolerance", [("f32", 1e-5), ("f16", 1e-3), ("u8", 0.01), (PER_TOKEN_U8, 0.02)]
)
@pytest.mark.parametrize("block_size, padding", [(32, 0), (128, 192), (48, 0), (640, 0)])
def test_a_mixed_step_in_any_blocks(setting, tolerance, block_size, padding):
    pages = make_pages(setting, block_size, padding=padding)
    requests = Requests(pages, [3 * block_size, 70, 1, 0], [1, 40, 1, 0])
    requests.store()
    requests.check(causal, tolerance=tolerance)


def test_a_window_reads_no_freed_block():
    requests = Requests(make_pages(), [128, 100, 5], [1, 9, 5])
    requests.store()
    requests.pages.blocks[requests.step.tables[:2, :2].long()] = torch.nan
    requests.check(lambda _, query, key: (key <= query) & (key > query - 20), window=20)


@pytest.mark.parametrize("is_causal", [False, [True, False, True]])
def test_a_window_that_is_not_causal_reaches_both_ways(is_causal):
    requests = Requests(make_pages(), [90, 100, 5], [30, 50, 5])
    requests.store()
    requests.step.causal = is_causal

    def sees(i, query, key):
        return ((key - query).abs() < 7) & ((key <= query) | (is_causal is False or i == 1))

    requests.check(sees, window=7)


@pytest.mark.parametrize("window", [None, 8])
def test_an_images_tokens_see_each_other(window):
    requests = Requests(make_pages(), [90, 100, 50], [1, 60, 50])
    requests.store()
    spans = {0: [(3, 20)], 1: [(30, 55), (70, 80), (95, 120)], 2: []}
    requests.step.mm_prefix_range = spans

    def sees(i, query, key):
        mask = key <= query
        for first, last in spans[i]:
            mask |= (query >= first) & (query <= last) & (key >= first) & (key <= last)
        return mask & (key > query - (window or 1000))

    requests.check(sees, window)


def test_an_encoders_requests_see_only_themselves():
    queries, (keys, values) = torch.randn(52, HEADS, DIM), torch.randn(2, 52, KV_HEADS, DIM)
    starts = torch.tensor([0, 30, 30, 50], dtype=torch.int32)
    out = torch.zeros_like(queries)
    attend_packed(keys, values, Step(starts, None, None, None, False, {}), queries, out, 9, {})
    at = torch.arange(50)
    mask = ((at < 30) == (at[:, None] < 30)) & ((at - at[:, None]).abs() < 9)
    expected = reference(queries[:50], keys[:50], values[:50], mask)
    torch.testing.assert_close(out[:50], expected.float())


def test_rows_without_a_slot_are_not_written():
    pages, expected = make_pages(), make_pages()
    keys, values = torch.randn(2, 8, KV_HEADS, DIM)
    slots = torch.tensor([-1, 30, 31, 32, -1, 33, 200])  # the last row is padding
    keys[[0, 4, 7]] = torch.nan
    pages.store(keys, values, slots)
    pages.store(keys, values, torch.full((8,), -1))
    for row in (1, 2, 3, 5, 6):
        expected.store(keys[row, None], values[row, None], slots[row, None])
    assert torch.equal(pages.data, expected.data) and not pages.has_warned
    assert (pages.data != 0xFF).any(dim=1).nonzero().flatten().tolist() == [0, 1, 6]


@pytest.mark.parametrize(
    "setting", ["f32", "bf16", "u8", PER_TOKEN_U8, "s4; key_cache_precision=s8"]
)
@pytest.mark.parametrize("part, number", [("keys", torch.nan), ("values", torch.inf)])
def test_a_nan_spoils_only_the_queries_that_see_it(setting, part, number, caplog):
    requests = Requests(make_pages(setting), [90, 100, 5], [1, 50, 5])
    requests.store()
    before = requests.attend()
    spoiled = getattr(requests, part)[1]
    good, spoiled[70, 1, 3] = spoiled[70, 1, 3].item(), number
    for _ in range(2):
        requests.store()
    first, second, third = requests.attend()
    assert torch.equal(first, before[0]) and torch.equal(third, before[2])
    torch.testing.assert_close(second[:20], before[1][:20], atol=0.02, rtol=0)
    assert second[20:].isnan().all()
    assert len(caplog.records) == 1 and "in layer" in caplog.text
    assert "wider range" not in caplog.text  # that would not help

    spoiled[70, 1, 3] = good  # as after a rejected draft
    requests.store()
    assert torch.equal(requests.attend()[1], before[1])


@pytest.mark.parametrize("setting", ["f16", "u8", PER_TOKEN_U8])
def test_a_number_beyond_the_format_is_clamped(setting, caplog):
    requests = Requests(make_pages(setting), [40, 5, 5], [4, 5, 5])
    requests.keys[0][3, 0, 0], requests.values[0][5, 1, :2] = -1e6, torch.tensor([1e9, -1e9])
    requests.store()
    clamped = requests.attend()
    assert "clamped" in caplog.text and "bf16 has a wider range" in caplog.text
    for rows in (requests.keys[0], requests.values[0]):
        rows.clamp_(-65504, 65504)
    requests.store()
    assert all(map(torch.equal, clamped, requests.attend())) and clamped[0].isfinite().all()


def test_a_slot_beyond_the_cache_is_still_an_error():
    rows = torch.randn(1, KV_HEADS, DIM)
    with pytest.raises(kvattn.ArgumentError, match="page"):
        make_pages().store(rows, rows, torch.tensor([12 * 32]))


@pytest.mark.parametrize("setting", ["bf16", "u8", PER_TOKEN_U8, "u4"])
@pytest.mark.parametrize(
    "small, large", [((1, 256), (1, 512)), ((2, 512), (8, 256)), ((4, 512), (16, 256))]
)
def test_gemma_4s_blocks_divide_each_other(setting, small, large):
    config = read_setting(setting)
    small, large = (Format(config, heads, dim, dim).token_bytes for heads, dim in (small, large))
    assert large == 2 * small


@pytest.mark.parametrize(
    "setting, dtype, formats",
    [
        ("u8", torch.bfloat16, "bf16 u8"),
        ("s4", torch.bfloat16, "bf16 s4"),
        ("u8", torch.float16, "f16 u8"),
        ("u8", torch.float32, "f16 u8"),
        ("f16", torch.bfloat16, "f16 f16"),
        (PER_TOKEN_U8, torch.bfloat16, "u8 u8"),
        ("u8; key_cache_group_size=16", torch.bfloat16, "u8 u8"),
    ],
)
def test_keys_have_8_bits_only_if_they_are_named(setting, dtype, formats):
    config = make_pages(str(config_for(read_setting(setting), dtype))).view.config
    assert f"{config.key_cache_precision} {config.value_cache_precision}" == formats


def test_the_hint_u8_holds_on_biased_keys():
    errors = {}
    for setting in ("u8", PER_TOKEN_U8):
        pages = make_pages(str(config_for(read_setting(setting), torch.bfloat16)))
        requests = Requests(pages, [384], [1])
        (queries,), (keys,), (values,) = requests.queries, requests.keys, requests.values
        keys[..., :4] += 100
        for each in (queries, keys):
            each.copy_(each.bfloat16())
        requests.store()
        expected = reference(queries, keys, values, None)
        errors[setting] = (requests.attend()[0] - expected).norm() / expected.norm()
    assert errors["u8"] < 0.01 < 0.05 < errors[PER_TOKEN_U8]


@pytest.mark.parametrize(
    "setting",
    [
        "1",
        "compact4",
        "key_cache_precision=u8; key_cache_group_size=channel",
        "u8; value_cache_group_size=48",
        "no_values=true",
        "values_shared_with_keys=true",
    ],
)
def test_a_format_that_cannot_be_served_is_refused_by_name(setting):
    with pytest.raises(kvattn.ArgumentError, match="KVATTN_VLLM"):
        make_pages(setting)


def test_an_error_does_not_quote_the_plugins_own_choice_as_the_users():
    config = config_for(read_setting("u8; value_cache_group_size=7"), torch.bfloat16)
    with pytest.raises(kvattn.ArgumentError, match="KVATTN_VLLM came to .*=bf16"):
        make_pages(str(config))


def test_blocks_that_cannot_hold_pages_are_refused():
    with pytest.raises(kvattn.ArgumentError, match="block size is 24"):
        page_size_for(24)
    with pytest.raises(kvattn.ArgumentError, match="cannot hold pages"):
        make_pages(block_size=48, padding=64)
    with pytest.raises(kvattn.ArgumentError, match="cannot hold pages"):
        Pages("layer", make_pages().form, torch.zeros(4, KV_HEADS, 32, 2 * DIM))


def test_a_vllm_without_the_hooks_gets_a_clear_error(monkeypatch):
    monkeypatch.setitem(sys.modules, "vllm", SimpleNamespace(__version__="0.9.2"))
    with pytest.raises(kvattn.Error, match="vLLM 0.9.2 .*customize_spec.*unset KVATTN_VLLM"):
        _release.check_hooks()


def test_without_the_setting_nothing_is_loaded():
    (entry,) = importlib.metadata.entry_points(group="vllm.general_plugins", name="kvattn")
    code = f"""
import sys, {entry.module}
{entry.module}.{entry.attr}()
assert not {{"kvattn", "numpy", "torch", "vllm"}} & sys.modules.keys()"""
    subprocess.run([sys.executable, "-c", code], env=os.environ | {"KVATTN_VLLM": ""}, check=True)
