"""Masks and padding, which must cost neither accuracy nor memory."""

from unittest.mock import Mock

import pytest
import torch
import transformers as hf

import kvattn
from kvattn.transformers import FallbackWarning, make_cache
from kvattn.transformers._layer import Layer
from kvattn.transformers._masks import Mask
from tiny_models import (
    COMPACT,
    DECODERS,
    FINE,
    IDS,
    LONG,
    PADDED,
    PADDING,
    SLIDING,
    assert_same,
    generate,
    models,
)

pytestmark = pytest.mark.filterwarnings("error::kvattn.transformers.FallbackWarning")


@pytest.mark.parametrize("family", DECODERS)
def test_a_second_turn_with_padding_between_the_turns(family):
    stock, model = models(family)
    cache = make_cache(model)
    first = generate(model, **PADDED, cache=cache).sequences
    second = {
        "input_ids": torch.cat([first, IDS * PADDING], 1),
        "attention_mask": torch.cat([PADDING, torch.ones(3, 12, dtype=torch.long), PADDING], 1),
    }
    assert_same(generate(model, **second, cache=cache), generate(stock, **second))


@pytest.mark.parametrize("family", ["llama", "gemma3"])
def test_a_compact_prompt_sees_what_decoding_would(family):
    _, model = models(family)
    ids, config = IDS.view(1, -1).repeat(1, 3), "kv_cache_precision=compact4"
    stepped = make_cache(model, config)
    with torch.no_grad():
        whole = model(ids, cache=make_cache(model, config)).logits
        steps = torch.cat([model(one, cache=stepped).logits for one in ids.split(1, 1)], 1)
    assert (whole - steps).abs().mean() < 0.005


@pytest.mark.parametrize("family", ["llama", "gemma3"])
def test_custom_masks_and_packed_sequences(family):
    stock, model = models(family)
    bias = torch.randn(3, 1, 30, 30, generator=torch.Generator().manual_seed(3))
    packed = {"position_ids": torch.arange(30)[None] % 12, "use_cache": False}
    with torch.no_grad():
        for ours, theirs in [
            (
                model(IDS, attention_mask=bias, cache=make_cache(model)),
                stock(IDS, attention_mask=bias),
            ),
            (model(IDS, **packed), stock(IDS, **packed)),
        ]:
            torch.testing.assert_close(ours.logits, theirs.logits, atol=5e-4, rtol=0)


CAUSAL = torch.ones(200, 200, dtype=torch.bool).tril()[None, None]


@torch.no_grad()
def logits(model, ids, config=COMPACT, cache=None, **arguments):
    return model(ids, cache=cache or make_cache(model, config), **arguments).logits


def assert_as_plain(ours, plain, exact):
    """What is left are the few codes that other sums of floats round the other way."""
    assert (ours - plain).abs().mean() < 0.1 * (plain - exact).abs().mean()


@pytest.mark.parametrize("hidden", [None, -torch.inf, torch.finfo(torch.float32).min, -1e9, -1e4])
def test_a_causal_mask_in_four_axes(hidden):
    stock, model = models("llama")
    ids, mask = LONG[:1, :200], CAUSAL if hidden is None else torch.where(CAUSAL, 0.0, hidden)
    ours = logits(model, ids, attention_mask=mask)
    assert_as_plain(ours, logits(model, ids), stock(ids).logits)


def gemma3_with_images(attention):
    torch.manual_seed(1)
    vision = {
        "hidden_size": 16,
        "intermediate_size": 16,
        "num_hidden_layers": 1,
        "num_attention_heads": 1,
    }
    config = hf.Gemma3Config(text_config=SLIDING | {"sliding_window": 150}, vision_config=vision)
    return hf.AutoModelForImageTextToText.from_config(config, attn_implementation=attention).eval()


@pytest.mark.parametrize("pads", [0, 16])
def test_token_types_and_images(pads):
    stock, model = gemma3_with_images("eager"), gemma3_with_images("kvattn")
    ids, types = LONG[:1, :300], torch.zeros(1, 300, dtype=torch.long)
    mask = {"attention_mask": (torch.arange(300) >= pads)[None]}
    plain, exact = (
        each[:, pads:] for each in (logits(model, ids, **mask), stock(ids, **mask).logits)
    )
    assert_as_plain(logits(model, ids, **mask, token_type_ids=types)[:, pads:], plain, exact)

    types[:, 230:290] = 1  # these see each other
    ours = logits(model, ids, **mask, token_type_ids=types)[:, pads:]
    with_image = stock(ids, **mask, token_type_ids=types).logits[:, pads:]
    assert (ours - with_image).abs().mean() < 1.5 * (plain - exact).abs().mean()
    assert_as_plain(ours[:, : 192 - pads], plain[:, : 192 - pads], exact[:, : 192 - pads])


def padded(kind):
    shown = torch.ones(3, 240, dtype=torch.bool)
    if kind == "left":
        shown[0, :16] = shown[1, :101] = False
    elif kind == "right":
        shown[0, 184:200] = shown[1, 70:200] = False
    else:
        shown[0, :5] = shown[0, 90:120] = shown[1, 200:230] = shown[2, 238] = False
    return shown


def in_four_axes(shown, first, end, padding_sees):
    mask = torch.ones(end, end, dtype=torch.bool).tril() & shown[:, None, None, :end]
    if padding_sees == "itself":
        mask |= torch.eye(end, dtype=torch.bool)
    elif padding_sees == "all":
        mask |= ~shown[:, None, :end, None]
    return torch.where(mask[:, :, first:], 0, torch.finfo(torch.float32).min)


def in_steps(model, shown, cache, mask_of=lambda shown, first, end: shown[:, :end]):
    """A prompt, a second one, and two tokens."""
    positions = (shown.cumsum(1) - 1).clamp(0)
    parts = [
        logits(
            model,
            LONG[:, a:b],
            cache=cache,
            attention_mask=mask_of(shown, a, b),
            position_ids=positions[:, a:b],
        )
        for a, b in [(0, 200), (200, 238), (238, 239), (239, 240)]
    ]
    return torch.cat(parts, 1)


@pytest.mark.parametrize(
    ("kind", "axes", "config"),
    [
        *((kind, axes, COMPACT) for kind in ("left", "right", "between") for axes in (2, 4)),
        ("left", "itself", COMPACT),  # 4 axes, in which padding sees that
        ("left", "all", COMPACT),
        ("left", 2, "kv_cache_precision=compact3"),
        ("between", 2, "key_cache_precision=u4; key_cache_group_size=channel"),
    ],
)
def test_padding_changes_nothing(kind, axes, config):
    stock, model = models("llama")
    shown, cache = padded(kind), make_cache(model, config)
    if axes == 2:
        ours = in_steps(model, shown, cache)
    else:
        ours = in_steps(model, shown, cache, lambda *step: in_four_axes(*step, axes))
    for row in range(3):
        ids = LONG[row, :240][shown[row]][None]
        assert cache.layers[0].paged.length(row) == ids.shape[1]
        assert_as_plain(ours[row, shown[row]], logits(model, ids, config)[0], stock(ids).logits[0])


@pytest.fixture
def floats_skip_padding(monkeypatch):
    """Float32 layers work as those with shared scales do, so that no rounding hides a wrong key."""
    initialize = Layer.lazy_initialization

    def initialize_and_mark(layer, keys, values):
        initialize(layer, keys, values)
        layer.defers = True

    monkeypatch.setattr(Layer, "lazy_initialization", initialize_and_mark)


@pytest.mark.usefixtures("floats_skip_padding")
@pytest.mark.parametrize("family", ["llama", "gemma2", "gpt-oss", "chunked", "shared keys"])
@pytest.mark.parametrize("kind", ["left", "right", "between"])
def test_without_its_padding_a_row_sees_what_stocks_does(family, kind):
    stock, model = models(family)
    shown, cache = padded(kind), make_cache(model)
    ours = in_steps(model, shown, cache)
    right = in_steps(stock, shown, hf.DynamicCache(config=stock.config))
    compared = shown
    if family != "chunked":  # padding gets its result too, if it sees a key
        compared = torch.nn.functional.pad(shown, (4, 0)).unfold(1, 5, 1).any(2)
    torch.testing.assert_close(ours[compared], right[compared], atol=1e-3, rtol=0)
    assert cache.layers[0].paged.length(0) == shown[0].sum()


@pytest.mark.usefixtures("floats_skip_padding")
@pytest.mark.parametrize("family", ["llama", "gemma3", "t5", "t5gemma"])
@pytest.mark.parametrize("beams", [1, 3])
def test_generating_without_padding(family, beams):
    stock, model = models(family)
    ours = generate(model, **PADDED, num_beams=beams, cache=make_cache(model))
    assert_same(ours, generate(stock, **PADDED, num_beams=beams))


@pytest.mark.usefixtures("floats_skip_padding")
def test_cropping_into_padding():
    stock, model = models("llama")
    shown, cache = padded("between"), make_cache(model)
    logits(model, LONG[:, :240], cache=cache, attention_mask=shown)
    cache.crop(-25)
    assert (cache.layers[0].keys[0, :, 90:120] == 0).all()
    shown[1, 215:] = True
    ours = logits(model, LONG[:, 215:240], cache=cache, attention_mask=shown)
    right = stock(LONG[:, :240], attention_mask=shown).logits
    torch.testing.assert_close(ours, right[:, 215:], atol=5e-4, rtol=0)


def test_padding_that_is_not_stored_cannot_be_shown():
    _, model = models("llama")
    cache = make_cache(model, COMPACT)
    logits(model, PADDED["input_ids"], cache=cache, attention_mask=PADDING)
    with pytest.raises(kvattn.ArgumentError, match="0 to 12 of row 1 were padding"):
        logits(model, IDS[:, :1], cache=cache)
    assert [layer.get_seq_length() for layer in cache.layers] == [30, 30]


def test_a_cache_that_is_copied_out_has_no_padding_and_an_exact_prompt():
    stock, _ = models("llama")
    shown, cache = padded("left"), make_cache(stock, COMPACT)
    with pytest.warns(FallbackWarning, match="copied out"):
        ours = logits(stock, LONG[:, :240], cache=cache, attention_mask=shown)
    torch.testing.assert_close(ours, stock(LONG[:, :240], attention_mask=shown).logits)
    assert [cache.layers[1].paged.length(row) for row in range(3)] == [224, 139, 240]


def test_shared_keys_warn_that_a_compact_prompt_is_not_chunked():
    _, model = models("shared keys")
    with pytest.warns(FallbackWarning, match="share another's keys"):
        logits(model, LONG[:1])
    generate(model, input_ids=LONG[:1], cache=make_cache(model, COMPACT))  # they get one query
    logits(model, LONG[:1], FINE)


@pytest.mark.parametrize("kept", [0, 1, 7])
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_sliced_mask_is_never_built(kept, mode, monkeypatch):
    stock, model = models("shared keys")
    monkeypatch.setattr(Mask, "as_bools", Mock(side_effect=AssertionError))
    with mode():
        ours = model(**PADDED, logits_to_keep=kept, cache=make_cache(model)).logits
        right = stock(**PADDED, logits_to_keep=kept).logits
    shown = PADDING[:, -kept:].bool()
    torch.testing.assert_close(ours[shown], right[shown], atol=5e-4, rtol=0)


def test_slices_of_a_mask_are_its_views():
    stock, model = models("llama")
    ours, right = (
        hf.masking_utils.create_causal_mask(each.config, torch.empty(3, 30, 1), PADDING, None)
        for each in (model, stock)
    )
    part = ours[..., 10:, :25][:, :, -8:]
    assert part.rules is not None and not ours.is_array
    assert torch.equal(torch.where(part.as_bools(), 0, right.min()), right[:, :, 22:, :25])
    ours[:, :, 20:].clamp_(min=-1)
    assert part.is_array and torch.equal(part, right[:, :, 22:, :25].clamp(min=-1))


@pytest.mark.parametrize("arguments", [{}, {"is_causal": True}, {"sliding_window": 3}])
def test_no_mask_hides_nothing_as_in_eager_attention(arguments):
    module = models("llama")[1].model.layers[0].self_attn
    assert module.is_causal
    q, k, v = torch.randn(1, 4, 6, 32), *torch.randn(2, 1, 2, 6, 32)
    right = torch.nn.functional.scaled_dot_product_attention(q, k, v, enable_gqa=True)
    ours, _ = hf.AttentionInterface()["kvattn"](module, q, k, v, None, **arguments)
    torch.testing.assert_close(ours, right.transpose(1, 2))


@torch.no_grad()
def test_bridgetower_whose_modules_say_that_they_are_causal():
    sizes = {"hidden_size": 64, "num_hidden_layers": 2}
    text = sizes | {"num_attention_heads": 2, "intermediate_size": 64, "vocab_size": 96}
    inputs, results = {"input_ids": IDS[:1], "pixel_values": torch.randn(1, 3, 32, 32)}, []
    for attention in ("eager", "kvattn"):
        torch.manual_seed(1)
        config = hf.BridgeTowerConfig(
            text_config=text,
            vision_config=sizes | {"image_size": 32},
            **sizes,
            num_attention_heads=2,
        )
        model = hf.AutoModel.from_config(config, attn_implementation=attention).eval()
        results.append(model(**inputs).text_features)
    torch.testing.assert_close(results[1], results[0], atol=1e-4, rtol=0)
