"""MLA attends to its stored latents, and anything else that a model does with them is stock's."""

import copy
import warnings
from unittest.mock import Mock

import pytest
import torch

from kvattn import ArgumentError
from kvattn.transformers import FallbackWarning, make_cache, usage
from kvattn.transformers._layer import Layer
from tiny_models import (
    COMPACT,
    FINE,
    IDS,
    LONG,
    ONE,
    PADDED,
    assert_same,
    enabled,
    generate,
    models,
)

pytestmark = pytest.mark.filterwarnings("error::kvattn.transformers.FallbackWarning")


@pytest.mark.parametrize(
    ("config", "is_shared", "error"), [(None, True, 1e-5), ("u8", True, 0.03), (FINE, False, 0.03)]
)
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_step_reads_nothing_out(config, is_shared, error, mode, monkeypatch):
    stock, model = models("latent")
    with mode():
        cache, right = make_cache(model, config), stock(LONG[:2, :200], logits_to_keep=4).logits
        model(LONG[:2, :196], cache=cache)
        monkeypatch.setattr(Layer, "read", None)
        ours = [model(ids, cache=cache).logits for ids in LONG[:2, 196:200].split([1, 3], 1)]
    assert (torch.cat(ours, 1) - right).norm() < error * right.norm()
    assert bool(cache.layers[0].form.config.values_shared_with_keys) == is_shared


@torch.no_grad()
def test_a_layers_keys_and_values_are_stocks():
    stock, model = models("latent")
    ours, right = model(IDS, cache=make_cache(model)).cache.layers[1], stock(IDS).cache.layers[1]
    for name in "keys", "values":
        torch.testing.assert_close(
            getattr(ours, name).clone(), getattr(right, name), atol=1e-4, rtol=0
        )


@pytest.mark.parametrize("config", [None, COMPACT])
def test_prompt_files(config, tmp_path):
    _, model = models("latent")
    cache, loaded = make_cache(model, config), make_cache(model, config)
    ids = generate(model, **ONE, cache=cache).sequences
    cache.save_prompt(tmp_path / "prompt.kv")
    assert loaded.load_prompt(tmp_path / "prompt.kv").length == 41
    assert_same(*(generate(model, input_ids=ids, cache=each) for each in (loaded, cache)))


def with_a_bias(attention):
    attention.kv_b_proj.bias = torch.nn.Parameter(torch.linspace(-1, 1, 128))


def with_an_adapter(attention):
    attention.kv_b_proj.register_forward_hook(
        lambda _, given, out: out + given[0].repeat(1, 1, 1, 4)
    )


def after_expanding(change):
    def patch(attention):
        expand = attention.expand_kv
        attention.expand_kv = lambda *latents: change(*expand(*latents))

    return patch


def with_a_rotary_part_in_front(attention):
    def expand(latents, rotary):
        both = attention.kv_b_proj(latents).view(len(latents), -1, 4, 32).transpose(1, 2)
        keys = both.new_empty(both.shape)
        keys[..., :16].copy_(rotary.expand(-1, 4, -1, -1))
        keys[..., 16:].copy_(both[..., :16])
        return keys, both[..., 16:]

    attention.expand_kv = expand


@pytest.mark.parametrize(
    "patch",
    [
        with_a_bias,
        with_an_adapter,
        with_a_rotary_part_in_front,
        after_expanding(lambda keys, values: (keys * 2, values)),
        after_expanding(lambda keys, values: (keys, keys[..., 8:24])),
        after_expanding(lambda keys, values: (keys, values[:, :, -1:].expand(values.shape))),
        after_expanding(lambda keys, values: (keys[..., :3].zero_(), keys, values)[1:]),
        after_expanding(lambda keys, values: (keys, values.neg_())),
    ],
)
def test_anything_else_is_computed(patch):
    stock, model = map(copy.deepcopy, models("latent"))
    for each in stock, model:
        patch(each.model.layers[0].self_attn)
    with pytest.warns(FallbackWarning, match="copied out"):
        ours = generate(model, **PADDED, max_new_tokens=3, cache=make_cache(model))
    assert_same(ours, generate(stock, **PADDED, max_new_tokens=3))


@pytest.mark.parametrize("arguments", [{}, {"num_beams": 2}])
def test_a_hook_may_keep_the_expansion(arguments):
    kept = []
    with pytest.warns(FallbackWarning, match="copied out"):
        for model in enabled("latent"):
            model.model.layers[0].self_attn.kv_b_proj.register_forward_hook(
                hook := Mock(return_value=None)
            )
            model.generate(**ONE, **arguments, max_new_tokens=3)
            kept.append(hook.call_args_list[-2].args[2] + 0)
    torch.testing.assert_close(*kept, atol=1e-4, rtol=0)


@pytest.mark.parametrize("is_computed", [False, True])
@pytest.mark.parametrize("through_data", [False, True])
def test_a_hook_that_changes_the_expansion_in_place_stops_reuse(is_computed, through_data):
    def steer(module, inputs, outputs):
        (outputs.data if through_data else outputs).mul_(gain)

    warnings.filterwarnings("ignore", ".*copied out")
    stock, model = enabled("latent")
    for each in stock, model:
        projection = each.model.layers[0].self_attn.kv_b_proj
        if is_computed:
            projection.register_forward_hook(lambda *given: (given[2].sum(), None)[1])
        projection.register_forward_hook(steer)
    reused = []
    for gain in 1, 1, 2, 3:  # noqa: B007
        assert_same(*(generate(each, **ONE, max_new_tokens=2) for each in (model, stock)))
        reused.append(usage(model).reused)
    assert reused == [0, 28, 0, 0] and "hook" in usage(model).obstacle


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_weight_that_is_there_only_during_its_projection(mode):
    def swap(module, *_):
        module.weight.data, module.other = module.other, module.weight.data

    stock, model = map(copy.deepcopy, models("latent"))
    for each in stock, model:
        projection = each.model.layers[0].self_attn.kv_b_proj
        projection.other = 2 * projection.weight.data
        projection.register_forward_pre_hook(swap)
        projection.register_forward_hook(swap)
    with mode():
        assert_same(generate(model, **ONE, cache=make_cache(model)), generate(stock, **ONE))


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_weight_that_changes_in_place_after_its_projection_is_refused(mode):
    model = copy.deepcopy(models("latent")[1])
    projection = model.model.layers[0].self_attn.kv_b_proj
    projection.register_forward_hook(lambda module, *_: (module.weight.neg_(), None)[1])
    with mode(), pytest.raises(ArgumentError, match="changed in place"):
        model(IDS, cache=make_cache(model))


@torch.no_grad()
def test_a_compiled_model():
    stock, model = models("latent")
    cache = make_cache(model)
    model(IDS[:, :29], cache=cache)
    ours = torch.compile(model, backend="eager")(IDS[:, 29:], cache=cache)
    torch.testing.assert_close(ours.logits, stock(IDS).logits[:, 29:], atol=5e-4, rtol=0)
