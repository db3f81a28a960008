"""A cache after a step that failed."""

from unittest.mock import Mock

import pytest
import torch

import kvattn
from kvattn.transformers import make_cache
from tiny_models import (
    IDS,
    LONG,
    ONE,
    assert_same,
    generate,
    models,
)

pytestmark = pytest.mark.filterwarnings("error::kvattn.transformers.FallbackWarning")


def fail_in_the_last_layer(model, error, ids, cache):
    def hook(module, inputs, outputs):
        if error is KeyboardInterrupt:
            raise error
        return torch.full_like(outputs, -90000)

    with model.model.layers[-1].self_attn.v_proj.register_forward_hook(hook), pytest.raises(error):
        model(ids, cache=cache)


@pytest.mark.parametrize("family", ["llama", "gemma3"])
@pytest.mark.parametrize("precision", ["f16", "compact4"])
@pytest.mark.parametrize("error", [kvattn.ArgumentError, KeyboardInterrupt])
@pytest.mark.parametrize(
    ("before", "failing"), [(0, (1, 9)), (70, (1, 1)), (70, (1, 300)), (70, (2, 3))]
)
@torch.no_grad()
def test_a_step_that_fails_is_undone(family, precision, error, before, failing):
    _, model = models(family)
    cache, untouched = (make_cache(model, f"kv_cache_precision={precision}") for _ in range(2))
    for each in (cache, untouched) if before else ():
        model(LONG[:1, :before], cache=each)
    fail_in_the_last_layer(model, error, LONG[: failing[0], : failing[1]], cache)
    assert [layer.get_seq_length() for layer in cache.layers] == [before] * 2
    ours, right = (model(IDS[:1], cache=each).logits for each in (cache, untouched))
    assert torch.equal(ours, right)


@pytest.mark.parametrize("before", [0, 4])
@torch.no_grad()
def test_so_is_a_decoders(before):
    stock, model = models("t5")
    cache, last = make_cache(model), model.decoder.block[1].layer[1]
    if before:
        model(IDS, decoder_input_ids=IDS[:, :before], cache=cache)
    with last.register_forward_pre_hook(Mock(side_effect=MemoryError)), pytest.raises(MemoryError):
        model(IDS, decoder_input_ids=LONG[:, :5], cache=cache)
    ours = model(IDS, decoder_input_ids=IDS[:, before:9], cache=cache).logits
    right = stock(IDS, decoder_input_ids=IDS[:, :9]).logits[:, before:]
    torch.testing.assert_close(ours, right, atol=5e-4, rtol=0)


@torch.no_grad()
def test_a_step_that_cannot_be_undone_ends_the_caches_use():
    stock, model = models("convolutions")
    cache = make_cache(model, "kv_cache_precision=f16")
    model(IDS, cache=cache)
    fail_in_the_last_layer(model, kvattn.ArgumentError, IDS, cache)
    with pytest.raises(kvattn.ArgumentError, match="earlier step failed"):
        model(IDS, cache=cache)
    cache.reset()
    torch.testing.assert_close(model(IDS, cache=cache).logits, stock(IDS).logits, atol=0.02, rtol=0)


def test_so_does_a_refusal_outside_a_model():
    cache, keys = make_cache(models("llama")[1], "kv_cache_precision=f16"), torch.ones(1, 2, 3, 32)
    cache.update(keys, keys, 0)
    with pytest.raises(kvattn.ArgumentError):
        cache.update(keys, keys * -90000, 1)
    with pytest.raises(kvattn.ArgumentError, match="earlier step failed"):
        cache.update(keys, keys, 0)


@pytest.mark.parametrize("before", [0, 9])
@torch.no_grad()
def test_so_do_layers_that_were_left_uneven_by_hand(before):
    stock, model = models("llama")
    cache, keys = make_cache(model), torch.ones(1, 2, 3, 32)
    if before:
        model(IDS[:1, :before], cache=cache)
    cache.update(keys, keys, 0)
    with pytest.raises(kvattn.ArgumentError, match="earlier step failed"):
        model(IDS[:1], cache=cache)
    assert_same(generate(model, **ONE, cache=cache), generate(stock, **ONE))
