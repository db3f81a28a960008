"""An enabled model never reuses a prefix that it would now compute in another way."""

import copy
import dataclasses

import pytest
import torch
import transformers as hf

from kvattn.transformers import enable, usage
from tiny_models import IDS, ONE, SLIDING, SMALL, assert_same, enabled, generate, tokens_run


def check(stock, model, **arguments):
    """Returns how many tokens were reused."""
    arguments = ONE | {"max_new_tokens": 2} | arguments
    assert_same(generate(model, **arguments), generate(stock, **arguments))
    return usage(model).reused


def values(model):
    return model.model.layers[0].self_attn.v_proj


def swap_two_embeddings(model):
    weight, rows = model.model.embed_tokens.weight.data, IDS[0, :2]
    weight[rows] = weight[rows.flip(0)]


def transpose(model):
    """Its bytes stay as they are."""
    values(model).weight.data = values(model).weight.data.T


def set_scale(model):
    model.model.layers[0].self_attn.scaling = 0.01


def replace_forward(model):
    weight = values(model).weight
    values(model).forward = lambda x: x @ weight.T / 2


CHANGES = {
    "in place": lambda model: values(model).weight.mul_(2),
    "through data": lambda model: values(model).weight.data.neg_(),
    "swapped rows": swap_two_embeddings,
    "transposed": transpose,
    "loaded": lambda model: values(model).load_state_dict({"weight": torch.eye(64)}),
    "rounded": lambda model: model.bfloat16().float(),
    "replaced": lambda model: setattr(model.model.layers[0].self_attn, "v_proj", torch.nn.Tanh()),
    "resized": lambda model: model.resize_token_embeddings(100, mean_resizing=False),
    "buffer": lambda model: model.model.rotary_emb.inv_freq.mul_(2),
    "attribute": set_scale,
    "forward": replace_forward,
}


@pytest.mark.parametrize("change", CHANGES)
@torch.no_grad()
def test_changed_weights(change):
    stock, model = enabled("llama")
    check(stock, model)
    for each in stock, model:
        torch.manual_seed(0)
        CHANGES[change](each)
    assert [check(stock, model) for _ in range(2)] == [0, 29]


def test_another_type():
    _, model = enabled("llama")
    for dtype, casts in (torch.float32, False), (torch.float32, True), (torch.bfloat16, False):
        for reused in 0, 29:
            with torch.autocast("cpu", enabled=casts), torch.inference_mode():
                generate(model.to(dtype), **ONE, max_new_tokens=1)
            assert usage(model).reused == reused


class Adapted(torch.nn.Module):
    """As in PEFT, choosing an adapter changes no tensor."""

    def __init__(self, base):
        super().__init__()
        self.base, self.scaling, self._active = base, {"a": 1.0, "b": -1.0}, ["a"]

    def forward(self, x):
        return self.base(x) + sum(self.scaling[name] * x for name in self._active)


def adapted():
    pair = enabled("llama")
    for each in pair:
        each.model.layers[0].self_attn.v_proj = Adapted(values(each)).eval()
    return pair


def test_each_adapter_has_its_own_prefixes():
    pair = adapted()
    for active, scale, reused in ("a", 1, 0), ("b", 1, 0), ("", 1, 0), ("a", 2, 0), ("a", 1, 29):
        for each in pair:
            values(each)._active[:], values(each).scaling["a"] = active, scale
        assert check(*pair) == reused


def wrapped(kind):
    """With a `kind` of module after the first layer's values."""
    pair = enabled("llama")
    for each in pair:
        each.model.layers[0].self_attn.v_proj = torch.nn.Sequential(values(each), kind()).eval()
    return pair


def test_a_changed_class():
    class Scaled(torch.nn.Module):
        factor = 1

    pair = wrapped(Scaled)
    for number in range(4):
        Scaled.forward = None  # so that the next may get its address
        Scaled.forward = lambda self, x, number=number: x * (self.factor + number)
        assert [check(*pair) for _ in range(2)] == [0, 29]
    Scaled.factor = -9
    assert check(*pair) == 0


def test_settings_that_have_no_dict():
    @dataclasses.dataclass(slots=True)
    class Settings:
        factor: float = 1
        channels: object = None

    class Scaled(torch.nn.Module):
        def forward(self, x):
            x[..., self.settings.channels] *= self.settings.factor
            return x

    pair, settings = wrapped(Scaled), Settings()
    for each in pair:
        values(each)[1].settings = settings
    for factor, end in (2, 8), (3, 8), (3, 16), (3, 24):
        settings.factor, settings.channels = factor, None
        settings.channels = slice(end)
        assert [check(*pair) for _ in range(2)] == [0, 29]


def test_a_module_that_starts_to_steer_the_last_token():
    class Steered(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("shift", torch.zeros(64))

        def forward(self, x):
            x[:, -1] += self.shift
            return x

    pair = wrapped(Steered)
    assert [check(*pair) for _ in range(2)] == [0, 29]
    for each in pair:
        values(each)[1].shift += 3
    assert [check(*pair, input_ids=IDS[:1, :length]) for length in (20, 30)] == [0, 0]
    assert "in parts" in usage(pair[1]).obstacle


def test_a_hook_that_failed_the_trial_is_removed():
    def steer(module, inputs, outputs):
        outputs[:, -1] += 3

    stock, model = enabled("llama")
    with values(model).register_forward_hook(steer):
        enable(model)
    assert [check(stock, model) for _ in range(2)] == [0, 29]


def test_a_change_while_it_generates():
    stock, model = adapted()

    def switch(ids, scores):
        values(model)._active = ["b"]
        return scores

    ids = model.generate(**ONE, max_new_tokens=9, logits_processor=[switch])
    values(model)._active = ["a"]
    assert check(stock, model, input_ids=ids) == 0


def test_a_hook_that_is_added_while_it_generates():
    (stock, model), handles = enabled("llama"), []

    def add(ids, scores):
        handles.append(values(model).register_forward_hook(lambda *given: given[2] + 1))
        return scores

    ids = model.generate(**ONE, max_new_tokens=9, logits_processor=[add])
    for handle in handles:
        handle.remove()
    assert check(stock, model, input_ids=ids) == 0


def test_dropout():
    pair = wrapped(lambda: torch.nn.Dropout(0))
    for each in pair:
        values(each).train()
    assert [check(*pair) for _ in range(2)] == [0, 29]
    for each in pair:
        values(each)[1].p = 0.001
    assert [check(*pair) for _ in range(2)] == [0, 0] and "eval()" in usage(pair[1]).obstacle


def test_a_hook_that_only_looks():
    _, model = enabled("llama")
    for tokens in 30, 2:
        with tokens_run(model) as counts:
            generate(model, **ONE, max_new_tokens=2)
            assert [*model.model.layers[0]._forward_pre_hooks.values()][0].__name__ == "<lambda>"
        assert counts == [tokens, 1]


@pytest.mark.parametrize("is_in_place", [False, True])
def test_a_hook_that_steers(is_in_place):
    pair = enabled("llama")

    def steer(module, inputs, outputs):
        if strength and outputs.shape[1] > 1:
            changed = (outputs.data if is_in_place else outputs.clone()).add_(strength)
            return None if is_in_place else changed

    for each in pair:
        values(each).register_forward_hook(steer)
    reused = []
    for strength in 0, 0, 1, 2, 0:  # noqa: B007
        reused.append(check(*pair))
    assert reused == [0, 28, 0, 0, 0] and "hook" in usage(pair[1]).obstacle


def test_a_new_hook_that_would_not_act_on_the_rest_of_a_prompt():
    def patch(module, inputs, outputs):
        outputs[:, 5:9] = 0

    pair = enabled("llama")
    check(*pair)
    for each in pair:
        values(each).register_forward_hook(patch)
    assert check(*pair) == 0


def test_long_rope():
    pair, ids = enabled("longrope"), IDS.view(1, -1)
    lengths = [(30, 0), (35, 30), (50, 0), (60, 50), (33, 32)]  # it changes after 36
    for length, reused in lengths:
        assert check(*pair, input_ids=ids[:, :length], max_new_tokens=4) == reused


def made(config, kind=hf.AutoModelForCausalLM):
    torch.manual_seed(0)
    stock = kind.from_config(config, attn_implementation="eager").eval()
    enable(model := copy.deepcopy(stock))
    return stock, model


def test_dynamic_rope():
    rope = {"rope_type": "dynamic", "factor": 4.0, "rope_theta": 100.0}
    pair = made(hf.LlamaConfig(**SMALL, max_position_embeddings=36, rope_parameters=rope))
    for length, reused in (30, 0), (50, 0), (60, 0), (35, 30):
        assert check(*pair, input_ids=IDS.view(1, -1)[:, :length], max_new_tokens=4) == reused


def test_token_types():
    pair = made(hf.GPT2Config(vocab_size=96, n_embd=64, n_layer=2, n_head=2, eos_token_id=None))
    types = [None, torch.zeros_like(IDS[:1]), IDS[:1] % 2]
    reused = [check(*pair, token_type_ids=each) for each in 2 * types]
    assert reused == [0, 0, 0, 29, 29, 0]


def test_a_prompt_whose_tokens_see_later_ones():
    pair = made(hf.LlamaConfig(**SMALL, is_causal=False))
    assert [check(*pair, input_ids=IDS[:1, :length]) for length in (1, 20, 30)] == [0, 0, 0]
    assert "in parts" in usage(pair[1]).obstacle


def test_a_state_that_only_decoding_reads():
    config = hf.MambaConfig(vocab_size=96, hidden_size=32, num_hidden_layers=2, eos_token_id=None)
    pair = [each.bfloat16() for each in made(config)]
    assert [check(*pair) for _ in range(2)] == [0, 0] and "in parts" in usage(pair[1]).obstacle


def test_images():
    vision = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1}
    vision |= {"num_attention_heads": 2, "image_size": 8, "patch_size": 4}
    config = hf.Gemma3Config(
        text_config=SLIDING, vision_config=vision, mm_tokens_per_image=4, image_token_index=1
    )
    pair, ids = made(config, hf.AutoModelForImageTextToText), IDS[:1].clone()
    for each in pair:
        torch.nn.init.eye_(each.model.multi_modal_projector.mm_input_projection_weight)
    ids[:, 5:9] = 1
    for image in torch.randn(2, 1, 3, 8, 8):
        assert (
            check(*pair, input_ids=ids, pixel_values=image, token_type_ids=(ids == 1).long()) == 0
        )
    assert [check(*pair, token_type_ids=0 * ids) for _ in range(2)] == [0, 29]
