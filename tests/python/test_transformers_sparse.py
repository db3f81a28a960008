"""Models that choose their keys give eager attention's tokens, and read only those keys."""

import copy
import warnings
from unittest.mock import Mock

import pytest
import torch
import transformers as hf
from torch.fx.experimental.proxy_tensor import make_fx

import kvattn
from kvattn.transformers import (
    FallbackWarning,
    _choice,
    _joined,
    _mapped,
    _reading,
    _rows,
    _scores,
    enable,
    make_cache,
    usage,
)
from sparse_models import CONFIGS, sparse_models
from tiny_models import COMPACT, FINE, IDS, LONG, ONE, PADDED, PADDING, assert_same, generate

# A cache that is copied out gives this warning too.
pytestmark = pytest.mark.filterwarnings("error::kvattn.transformers.FallbackWarning")

# One family for each way to choose: tokens, pools, blocks, and compressed tokens.
KINDS = ["deepseek_v32", "qwen4", "minimax_m3", "deepseek_v4"]
FEW = {"max_new_tokens": 6}


@pytest.fixture(autouse=True)
def kolibris_indexer_copies_the_layers_own_keys_out(request):
    if "kolibri1_1" in request.node.name:
        warnings.filterwarnings("ignore", ".*copied out")


def spy(monkeypatch, module, name):
    mock = Mock(wraps=getattr(module, name))
    monkeypatch.setattr(module, name, mock)
    return mock


def assert_close(ours, right, shown=...):
    torch.testing.assert_close(ours.logits[shown], right.logits[shown], atol=5e-4, rtol=0)


@pytest.mark.parametrize("family", CONFIGS)
@pytest.mark.parametrize(
    "arguments",
    [ONE, PADDED | {"num_beams": 2}, PADDED | {"prefill_chunk_size": 11}],
    ids=["greedy", "beams", "chunks"],
)
def test_generate(family, arguments):
    stock, model = sparse_models(family)
    ours = generate(model, **arguments | FEW, cache=make_cache(model))
    assert_same(ours, generate(stock, **arguments | FEW))


@pytest.mark.parametrize("family", [name for name in CONFIGS if name != "kolibri1_1"])
@torch.inference_mode()
def test_a_step_reads_only_the_chosen_keys(family, monkeypatch):
    stock, model = sparse_models(family)
    cache = make_cache(model)
    model(LONG[:1, :199], cache=cache)
    calls = [spy(monkeypatch, each, "attend") for each in (_rows, _joined)]
    scoring = spy(monkeypatch, _scores, "score_keys")
    monkeypatch.setattr(_choice.Choice, "as_bools", None)
    ours = model(LONG[:1, 199:200], cache=cache)
    assert_close(ours, stock(LONG[:1, :200], logits_to_keep=1))
    selections = [call.args[1][0].selection for each in calls for call in each.call_args_list]
    counts = [each.entries.shape[-1] * each.block for each in selections if each is not None]
    kinds = model.config.get_text_config().layer_types
    assert len(counts) == kinds.count("indexed_attention") + kinds.count(
        "compressed_sparse_attention"
    )
    assert max(counts) <= 12 and scoring.called


@pytest.mark.parametrize("family", ["kolibri1_1"])
@torch.no_grad()
def test_only_the_chosen_tokens_are_rounded(family, monkeypatch):
    stock, model = sparse_models(family)
    cache = make_cache(model)
    model(IDS[:, :27], cache=cache)
    monkeypatch.setattr(_mapped.Mapped, "compute", None)
    calls = spy(monkeypatch, _reading, "attend")
    assert_close(model(IDS[:, 27:], cache=cache), stock(IDS, logits_to_keep=3))
    assert [call.args[0].keys.shape[2] for call in calls.call_args_list] == [3 * 8] * 2


@pytest.mark.parametrize("family", ["kolibri1_1"])
@pytest.mark.parametrize(
    "change",
    [
        lambda k: (k.abs() + 1) / k.amax(-1, keepdim=True).abs().clamp(min=1),
        lambda k: k - k.amax(2, keepdim=True),
        lambda k: k.flatten(-2).unflatten(-1, (-1, 32)) * 2,
        lambda k: k * torch.arange(9)[:, None],
        lambda k: torch.where(k < 0, 0.5, k).to(torch.bfloat16).float(),
        lambda k: [x := k * 2, y := x + 1, x.zero_(), y + x][-1],
        lambda k: [x := k * 2, y := x.unflatten(3, (2, 16)), x.neg_(), y.flatten(3) + 1][-1],
        lambda k: [x := k * 2, x.detach().neg_(), x + 1][-1],
    ],
)
def test_any_change_of_the_keys_gives_what_stock_would(family, change):
    _, model = sparse_models(family)
    keys = torch.randn(2, 2, 9, 32, generator=torch.Generator().manual_seed(0))
    stored, _ = make_cache(model).update(keys, keys, 1)
    assert torch.equal(change(stored).clone(), change(keys))


def enabled(family, **budget):
    stock, _ = sparse_models(family)
    enable(model := copy.deepcopy(stock), **budget)

    def check(cache=None, **arguments):
        arguments.setdefault("attention_mask", torch.ones_like(arguments["input_ids"]))
        ours = generate(model, **FEW | arguments, cache=cache)
        assert_same(ours, generate(stock, **FEW | arguments))
        return ours, usage(model)

    return check


@pytest.mark.parametrize("family", CONFIGS)
def test_an_enabled_model(family):
    check = enabled(family)
    first, _ = check(**ONE)
    _, used = check(input_ids=torch.cat([first.sequences, IDS[1:2, :5]], 1), num_beams=2)
    if words := {"deepseek_v4": "compressed tokens", "mistral_large4": "only index"}.get(family):
        assert used.reused == 0 and words in used.obstacle
    else:
        assert (used.reused, used.obstacle) == (2 * 35, None)
    check(input_ids=torch.cat([first.sequences, IDS[2:, :3]], 1), cache=first.cache)


@pytest.mark.parametrize(
    ("family", "words"), [("dots3_note", None), ("qwen4", "state"), ("minimax_m3", "blocks")]
)
def test_an_enabled_model_with_padding(family, words):
    check = enabled(family)
    check(input_ids=IDS[1:2, 13:])
    first, used = check(**PADDED)
    assert words in used.obstacle if words else used.reused > 0 and used.obstacle is None
    ids = torch.cat([first.sequences, IDS[:, :3]], 1)
    check(
        input_ids=ids,
        attention_mask=torch.cat([PADDING, torch.ones(3, 9).long()], 1),
        cache=first.cache,
    )


@pytest.mark.parametrize("family", ["deepseek_v32", "minimax_m3", "glm5_next"])
def test_a_prefix_that_ends_within_an_earlier_text(family):
    check = enabled(family)
    check(input_ids=LONG[:1, :150])
    for other in IDS[:1, :5], IDS[1:2, :7]:
        _, used = check(input_ids=torch.cat([LONG[:1, :135], other], 1), max_new_tokens=3)
    assert used.reused == 135


def test_an_enabled_model_takes_drafts_back():
    _, used = enabled("deepseek_v32")(
        input_ids=IDS[:1, :6].repeat(1, 5), prompt_lookup_num_tokens=4
    )
    assert used.obstacle is None


@pytest.mark.parametrize("family", [*KINDS, "mistral_large4"])
def test_drafts_are_taken_back(family):
    stock, model = sparse_models(family)
    ids = IDS[:1, :6].repeat(1, 5)
    ours = generate(model, input_ids=ids, prompt_lookup_num_tokens=4, cache=make_cache(model))
    assert_same(ours, generate(stock, input_ids=ids))


@pytest.mark.parametrize("family", ["deepseek_v32", "mistral_large4", "minimax_m3", "deepseek_v4"])
def test_a_second_turn_and_beams_on_a_copy(family):
    stock, model = sparse_models(family)
    cache = make_cache(model)
    first = generate(model, **PADDED | FEW, cache=cache).sequences
    ids = torch.cat([first, IDS[:, 10:20] * PADDING[:, 10:20], IDS[:, :3]], 1)
    mask = torch.cat([PADDING, torch.ones(3, 6), PADDING[:, 10:20], torch.ones(3, 3)], 1).long()
    for each, more in (copy.deepcopy(cache), {"num_beams": 2}), (cache, {}):
        arguments = {"input_ids": ids, "attention_mask": mask} | FEW | more
        with model.get_input_embeddings().register_forward_hook(hook := Mock(return_value=None)):
            assert_same(generate(model, **arguments, cache=each), generate(stock, **arguments))
        assert hook.call_args_list[0].args[1][0].shape[1] == 14


@pytest.mark.parametrize("family", ["kolibri1_1"])
def test_an_indexer_that_takes_padding_for_text_still_finds_it(family):
    stock, model = (copy.deepcopy(sparse_models(family)[0]) for _ in range(2))
    stock.set_attn_implementation("sdpa")  # as ours, it gives zeros to padding that sees no key
    enable(model)
    first = generate(model, **PADDED | FEW)  # whose cache leaves padding out
    ids = torch.cat([first.sequences, IDS[:, 10:20] * PADDING[:, 10:20], IDS[:, :3]], 1)
    mask = torch.cat([PADDING, torch.ones(3, 6), PADDING[:, 10:20], torch.ones(3, 3)], 1).long()
    arguments = {"input_ids": ids, "attention_mask": mask} | FEW
    theirs = generate(stock, **PADDED | FEW).cache
    ours = generate(model, **arguments, cache=first.cache)
    assert_same(ours, generate(stock, **arguments, cache=theirs))


@pytest.mark.parametrize("family", ["deepseek_v32", "mistral_large4", "minimax_m3"])
@torch.no_grad()
def test_crop(family):
    stock, model = sparse_models(family)
    cache = make_cache(model)
    model(torch.cat([IDS[:, :20], LONG[:, :50]], 1), cache=cache)
    cache.crop(-50)
    assert_close(model(IDS[:, 20:], cache=cache), stock(IDS, logits_to_keep=10))


@torch.no_grad()
def test_pools_cannot_be_cropped_without_a_record():
    stock, model = sparse_models("deepseek_v4")
    cache = make_cache(model)
    model(IDS[:, :21], cache=cache)
    with pytest.raises(kvattn.ArgumentError, match="activate_past_recording"):
        cache.crop(-3)
    tails = (each.get_compression_tail(0) for each in (cache, stock(IDS[:, :21]).cache))
    torch.testing.assert_close(*tails)
    assert_close(model(IDS[:, 21:], cache=cache), stock(IDS, logits_to_keep=9))


@pytest.mark.parametrize("family", ["mistral_large4", "deepseek_v4"])
@pytest.mark.parametrize(("before", "rows"), [(0, 1), (21, 1), (21, 2)])
@torch.no_grad()
def test_a_step_that_fails_is_undone(family, before, rows):
    stock, model = sparse_models(family)
    cache = make_cache(model)
    if before:
        model(IDS[:1, :before], cache=cache)
    with model.lm_head.register_forward_pre_hook(Mock(side_effect=MemoryError)):
        with pytest.raises(MemoryError):
            model(LONG[:rows, :13], cache=cache)
    assert_close(model(IDS[:1, before:], cache=cache), stock(IDS[:1], logits_to_keep=30 - before))


@pytest.mark.parametrize("family", KINDS)
@pytest.mark.parametrize("config", ["u8", FINE, COMPACT])
@torch.no_grad()
def test_formats_that_leave_padding_out(family, config):
    """Each of them has the last 64 tokens in f16, or all in 8 bits."""
    stock, model = sparse_models(family)
    cache, right = make_cache(model, config), stock(**PADDED).logits
    ours = [
        model(IDS[:, a:b] * PADDING[:, a:b], attention_mask=PADDING[:, :b], cache=cache).logits
        for a, b in [(0, 10), (10, 27), (27, 28), (28, 29), (29, 30)]
    ]
    errors = (torch.cat(ours, 1) - right).norm(dim=2) / right.norm(dim=2)
    errors = errors[PADDING.bool()]
    assert errors.quantile(0.9) < 0.05


@pytest.mark.parametrize("family", KINDS)
@pytest.mark.parametrize(
    "how", [{}, {"cache_implementation": "static"}, {"use_cache": False}], ids=str
)
def test_stocks_caches(family, how):
    stock, model = sparse_models(family)
    arguments = PADDED | {"max_new_tokens": 3} | how
    assert_same(generate(model, **arguments), generate(stock, **arguments))


@pytest.mark.parametrize("family", ["deepseek_v32", "minimax_m3"])
def test_eager_attention_gets_the_choice_as_a_mask(family):
    stock, model = sparse_models(family)
    with pytest.warns(FallbackWarning, match="gradients"):
        assert_close(model(**PADDED), stock(**PADDED), PADDING.bool())


def test_blocks_refuse_a_pass_that_is_computed_again():
    model = copy.deepcopy(sparse_models("minimax_m3")[1]).train()
    model.activation_checkpointing_enable()
    with pytest.warns(FallbackWarning), pytest.raises(kvattn.ArgumentError, match="checkpointing"):
        model(**PADDED, use_cache=False).logits.sum().backward()


@pytest.mark.parametrize("family", KINDS)
@torch.no_grad()
def test_bfloat16(family):
    stock, model = (copy.deepcopy(each).bfloat16() for each in sparse_models(family))
    cache, right = make_cache(model), stock(IDS).logits.float()
    ours = torch.cat([model(part, cache=cache).logits for part in IDS.split([26, 1, 3], 1)], 1)
    errors = (ours - right).norm(dim=2) / right.norm(dim=2)
    assert errors.median() < 0.05 and errors[:, 26:].median() < 0.05


@torch.no_grad()
def test_prompt_files_are_refused(tmp_path):
    _, model = sparse_models("deepseek_v32")
    model(IDS, cache=(cache := make_cache(model)))
    for call in cache.save_prompt, cache.load_prompt:
        with pytest.raises(kvattn.ArgumentError, match="a prompt file cannot hold"):
            call(tmp_path / "prompt.kv")


@pytest.mark.parametrize("count", [0, 3, 90])
@pytest.mark.parametrize("lists", [1, 2])
@pytest.mark.parametrize("has_mask", [False, True])
def test_indices_of_your_own(count, lists, has_mask):
    torch.manual_seed(0)
    query, (key, value) = torch.randn(2, 4, 20, 16), torch.randn(2, 2, 2, 100, 16)
    indices = torch.randint(-3, 103, (2, lists, 20, count))
    mask = torch.randn(2, 1, 20, 100) if has_mask else None
    ours, _ = hf.AttentionInterface()["kvattn"](
        torch.nn.Module(), query, key, value, mask, indices=indices.squeeze(1)
    )
    chosen = (indices[..., None] == torch.arange(100)).any(3).repeat_interleave(4 // lists, 1)
    bias = torch.where(chosen, mask if has_mask else 0.0, -torch.inf)
    right = torch.nn.functional.scaled_dot_product_attention(
        query, key, value, bias, enable_gqa=True
    )
    torch.testing.assert_close(ours, right.transpose(1, 2))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_indices_in_a_trace_with_a_mask_of_a_narrower_type(dtype):
    torch.manual_seed(0)
    query, key, value = torch.randn(3, 1, 2, 8, 16)
    indices, mask = torch.randint(8, (1, 8, 3)), torch.randn(1, 1, 8, 8).to(dtype)

    def attention(mask):
        ours = hf.AttentionInterface()["kvattn"]
        return ours(torch.nn.Module(), query, key, value, mask, indices=indices)[0]

    torch.testing.assert_close(make_fx(attention)(mask)(mask), attention(mask))


@pytest.mark.parametrize(
    ("name", "indices", "words"),
    [
        ("indices", IDS, "must be integers, as"),
        ("indices", torch.ones(1, 2, 3), "must be integers, as"),
        ("block_indices", torch.ones(1, 2, 3).long(), "block_size"),
    ],
)
def test_bad_indices(name, indices, words):
    q = torch.ones(1, 2, 2, 16)
    with pytest.raises(kvattn.ArgumentError, match=words):
        hf.AttentionInterface()["kvattn"](torch.nn.Module(), q, q, q, None, **{name: indices})


@pytest.mark.parametrize(
    "indexer",
    [
        lambda s, w: s,
        lambda s, w: (s * -2).relu().sum(2),
        lambda s, w: (s * w[..., None]).relu().sum(2),
        lambda s, w: (3 * s.relu() * w[..., None]).sum(dim=-2),
        lambda s, w: (s * 0.5).relu().sum(2, keepdim=True),
        lambda s, w: s.relu().sum(1),
        lambda s, w: (s * s).sum(2),
        lambda s, w: (s * torch.arange(s.shape[3]).float()).sum(2),
        lambda s, w: torch.matmul(w[:, :, None], s.relu_()),
        lambda s, w: (torch.nn.functional.relu(s, inplace=True), s.sum(2))[1],
        lambda s, w: (s.relu(), s.neg_())[0].sum(2),
    ],
)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_any_use_of_index_products_gives_what_stock_would(indexer, dtype):
    _, model = sparse_models("deepseek_v32")
    torch.manual_seed(0)
    keys, q = torch.randn(2, 12, 32).to(dtype), torch.randn(2, 3, 4, 32).to(dtype).float()
    weights, counts = torch.randn(2, 3, 4), (torch.arange(13) - torch.tensor([[0], [4]])).relu()
    found = []
    for cache in make_cache(model), hf.DynamicCache(config=model.config):
        cache.update_compressed_states(keys[:, :7], 0, counts[:, :8], 7)
        stored = cache.update_compressed_states(keys[:, 7:], 0, counts, 5)
        products = torch.matmul(q, stored.transpose(-1, -2).float().unsqueeze(1))
        found.append(indexer(products, weights) + 0)
    torch.testing.assert_close(*found, atol=1e-3, rtol=1e-4)
