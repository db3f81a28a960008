"""select_keys chooses the keys that each family's own indexer in transformers does.

A tiny random model runs as it is. A family's function gets what its indexer multiplied, and makes
the same choice with the options that docs/sparse.md gives.
"""

from dataclasses import dataclass, field

import pytest
import torch
import transformers as hf
from torch.overrides import TorchFunctionMode
from transformers.models.kolibri1_1.modeling_kolibri1_1 import nvfp4_fake_quantize

from kvattn import Request, View, select_keys

# With many heads, no two keys tie at 0, where torch.topk may take either.
HEADS, DIM, TOP, POOL = 24, 32, 16, 4
# Prompts and decoding, from less than a pool to five times the top.
STEPS = [[2, 1, 1, 1, 8, 1, 1, 1, 1, 1, 1, 1, 1, 50, 1, 1, 1, 1], [75, 1, 1, 1, 1, 1]]

TINY = {
    "vocab_size": 512,
    "hidden_size": 64,
    "num_hidden_layers": 1,
    "num_attention_heads": 4,
    "num_key_value_heads": 4,
    "initializer_range": 0.2,
    "pad_token_id": None,
    "bos_token_id": None,
    "eos_token_id": None,
    "layer_types": ["indexed_attention"],
}
INDEX = {"index_n_heads": HEADS, "index_head_dim": DIM, "index_topk": TOP}
DENSE = {"mlp_layer_types": ["dense"], "intermediate_size": 32}
LATENT = TINY | INDEX | DENSE | {"kv_lora_rank": 16, "qk_nope_head_dim": 16, "v_head_dim": 16}
DSA = LATENT | {"q_lora_rank": 32, "qk_rope_head_dim": 16}


@dataclass
class Call:
    """One call of an indexer, for so many tokens from `position` on."""

    position: int
    count: int
    inputs: tuple = ()
    factors: list = field(default_factory=list)  # of each torch.matmul
    weights: torch.Tensor | None = None  # [token][head], but for a positive factor
    result: object = None

    @property
    def queries(self):
        return self.factors[0][0][0]

    def keys(self, pool=1):
        """Without the stand-in that transformers has for an unfinished pool."""
        finished = (self.position + self.count) // pool
        return View(self.factors[0][1][0].permute(2, 0, 1)[:finished])

    @property
    def request(self):
        return Request(position=self.position)


class Recording(TorchFunctionMode):
    def __init__(self, call):
        super().__init__()
        self.call = call

    def __torch_function__(self, function, types, arguments=(), options=None):
        if function is torch.matmul:
            self.call.factors.append(arguments)
        return function(*arguments, **options or {})


@torch.no_grad()
def calls_of(model, steps):
    indexer = next(each for name, each in model.named_modules() if name.endswith(".indexer"))
    calls, forward = [], indexer.forward

    def recorded(*inputs, **options):
        with Recording(calls[-1]):
            calls[-1].inputs, calls[-1].result = inputs, forward(*inputs, **options)
        return calls[-1].result

    indexer.forward = recorded
    for name, module in indexer.named_modules():
        if name.endswith("weights_proj"):
            module.register_forward_hook(lambda _, __, out: setattr(calls[-1], "weights", out[0]))
    cache, position = hf.DynamicCache(config=model.config), 0
    for ids in torch.randperm(TINY["vocab_size"])[None, : sum(steps)].split(steps, 1):
        calls.append(Call(position, ids.shape[1]))
        model(ids, cache=cache, use_cache=True)
        position += ids.shape[1]
    return calls


def as_sets(entries):
    return [set(row) - {-1} for row in entries.flatten(0, -2).tolist()]


def tokens_of(selection, position):
    """For each query and list, the tokens that causal attention would read."""
    block, lists = selection.block, selection.entries[0, ..., 0].numel()
    return [
        {t for t in range(position + row // lists + 1) if t // block in entries}
        for row, entries in enumerate(as_sets(selection.entries))
    ]


def tokens(call):
    top = select_keys(call.keys(), 0, call.queries, call.weights, count=TOP, scale=DIM**-0.5)
    return tokens_of(top, call.position), as_sets(call.result)


def compressed_entries(call):
    keys = call.keys(POOL)
    top = select_keys(keys, call.request, call.queries, call.weights, count=TOP, pool=POOL)
    return as_sets(top.entries), as_sets(call.result)


def pools(size, unfinished):
    def choose(call):
        options = {"count": TOP // size + unfinished, "pool": size, "unfinished": unfinished}
        top = select_keys(call.keys(size), call.request, call.queries, call.weights, **options)
        return tokens_of(top, call.position), as_sets(call.result)

    return choose


def blocks(call):
    queries = call.factors[0][0]  # [batch][head][token][dim]
    top = select_keys(call.keys(), 0, queries, count=9, block=2, keep_last=2, lists=4, relu=False)
    own_blocks, own_tokens = (as_sets(each.transpose(1, 2)) for each in call.result)
    assert as_sets(top.entries) == own_blocks
    return tokens_of(top, call.position), own_tokens


def two_stages(call):
    """It scores attention's own queries and keys: first the means of pools, and then tokens."""
    queries = nvfp4_fake_quantize(call.inputs[0][0, :HEADS]).transpose(0, 1)
    keys = nvfp4_fake_quantize(call.inputs[1][0, :1]).transpose(0, 1)
    first, last, candidates, bias = 2, 3, 7, None
    if len(call.factors) == 2:
        means = call.keys(POOL)
        pooled = select_keys(means, call.request, queries, count=candidates, pool=POOL).entries
        key, length = torch.arange(len(keys)), call.position + 1 + torch.arange(len(queries))
        bias = (pooled[..., None] == key // POOL).any(1) | (pooled[:, -1:] < 0)
        bias = (bias | (key < first) | (key >= length[:, None] - last))[:, None]
    options = {"count": TOP + first + last, "keep_first": first, "keep_last": last, "bias": bias}
    top = select_keys(View(keys), 0, queries, **options)
    return tokens_of(top, call.position), as_sets(call.result[0])


def glm5_next(**settings):
    return hf.Glm5NextTextConfig(**DSA | {"qk_rope_head_dim": 0}, hc_sinkhorn_iters=1, **settings)


FAMILIES = {
    "deepseek_v32": (lambda: hf.DeepseekV32Config(**DSA), tokens),
    "glm_moe_dsa": (lambda: hf.GlmMoeDsaConfig(**DSA), tokens),
    "hy_v4": (lambda: hf.HYV4Config(**DSA), tokens),
    "mistral_large4": (lambda: hf.MistralLarge4TextConfig(**LATENT, qk_rope_head_dim=16), tokens),
    "deepseek_v4": (
        lambda: hf.DeepseekV4Config(
            **TINY | {"layer_types": ["compressed_sparse_attention"], "num_key_value_heads": 1},
            **INDEX,
            head_dim=64,
            q_lora_rank=32,
            o_groups=2,
            o_lora_rank=16,
            mlp_layer_types=["moe"],
            moe_intermediate_size=16,
            n_routed_experts=2,
            num_experts_per_tok=1,
            hc_sinkhorn_iters=1,
        ),
        compressed_entries,
    ),
    "glm5_next": (lambda: glm5_next(index_kpool=16), pools(16, True)),
    "glm5_next without tail": (
        lambda: glm5_next(index_kpool=POOL, index_kpool_always_select_tail=False),
        pools(POOL, False),
    ),
    "qwen4": (
        lambda: hf.Qwen4TextConfig(
            **TINY,
            head_dim=DIM,
            intermediate_size=32,
            hc_lowrank=8,
            indexer_n_heads=HEADS,
            indexer_head_dim=DIM,
            indexer_budget=TOP,
            indexer_compress_ratio=POOL,
        ),
        pools(POOL, True),
    ),
    "kolibri1_1": (
        lambda: hf.Kolibri1_1Config(
            **TINY | {"num_attention_heads": HEADS, "num_key_value_heads": 1},
            head_dim=DIM,
            mlp_only_layers=[0],
            mlp_only_intermediate_size=32,
            index_num_heads=HEADS,
            index_topk=TOP,
            index_pool_size=7 * POOL,
            index_compression=POOL,
            index_num_sink_tokens=2,
            index_num_local_tokens=3,
        ),
        two_stages,
    ),
    "minimax_m3_vl": (
        lambda: hf.MiniMaxM3VLTextConfig(
            **TINY | DENSE,
            head_dim=DIM,
            rotary_dim=16,
            dense_intermediate_size=32,
            index_n_heads=4,
            index_head_dim=DIM,
            index_block_size=2,
            index_topk_blocks=9,
            index_local_blocks=2,
        ),
        blocks,
    ),
}


@pytest.mark.parametrize("steps", STEPS, ids=["short prompt", "long prompt"])
@pytest.mark.parametrize("family", FAMILIES)
def test_the_choice_is_the_models(family, steps):
    make_config, choose = FAMILIES[family]
    torch.manual_seed(0)
    model = hf.AutoModel.from_config(make_config(), attn_implementation="eager").eval()
    for call in calls_of(model, steps):
        ours, theirs = choose(call)
        assert ours == theirs, f"at position {call.position}"
    assert TOP <= len(theirs[-1]) < sum(steps) / 1.5
