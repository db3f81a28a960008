"""Graphs of the two nodes that a layer of DeepSeek V3.2 or GLM-5 spends its context on.

One query gets enough layers for its keys to come from DRAM. With more queries, the
arithmetic outweighs the reads, so they get one layer.
"""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
from numpy.typing import NDArray

from attention_graph import Heads, Model, Nodes, causal
from ggml_api import TYPES, Pointer, call

TOKENS = 32768
CHOSEN = 2048
INDEX_DIM = 128
KEY_DIM, VALUE_DIM = 576, 512


def by_token(model: Model, cache: Pointer, dim: int) -> Pointer:
    """The first dims of a cache, as [dim, 1, token]."""
    row = call("row_size", TYPES[model.types[0]], model.heads.dim)
    return int(call("view_4d", model.context, cache, dim, 1, TOKENS, 1, row, row, row * TOKENS, 0))


@contextmanager
def indexer(heads: int, cache: str, queries: int, threads: int) -> Iterator[Nodes]:
    layers = 16 if queries == 1 else 1
    with Model(Heads(heads, 1, INDEX_DIM), (cache,), TOKENS, layers, threads) as model:
        query = model.random("f32", INDEX_DIM, heads, queries)
        rest = (model.random("f32", heads, queries), model.mask(causal([TOKENS], queries)))
        nodes = [
            call("lightning_indexer", model.context, query, by_token(model, keys, INDEX_DIM), *rest)
            for (keys,) in model.caches
        ]
        yield Nodes(model, nodes, layers)


def choose(queries: int, random: np.random.Generator) -> NDArray[np.bool_]:
    """Each query has its own keys, which are spread evenly."""
    visible = np.zeros((queries, TOKENS), np.bool_)
    for end, row in enumerate(visible, TOKENS - queries + 1):
        row[random.choice(end, CHOSEN, replace=False)] = True
    return visible


@contextmanager
def chosen_attention(heads: int, cache: str, queries: int, threads: int) -> Iterator[Nodes]:
    """MLA, with a mask for each layer. Four layers read their own parts of one cache."""
    layers = 32 if queries == 1 else 1
    random = np.random.default_rng(0)
    with Model(Heads(heads, 1, KEY_DIM), (cache,), TOKENS, -(-layers // 4), threads) as model:
        query = model.random("f32", KEY_DIM, heads, queries)
        nodes = []
        for layer in range(layers):
            (keys,) = model.caches[layer % len(model.caches)]
            sides = [by_token(model, keys, dim) for dim in (KEY_DIM, VALUE_DIM)]
            inputs = [call("permute", model.context, x, 0, 2, 1, 3) for x in [query, *sides]]
            mask = model.mask(choose(queries, random))
            nodes.append(call("flash_attn_ext", model.context, *inputs, mask, KEY_DIM**-0.5, 0, 0))
            call("flash_attn_ext_set_n_kv_max", nodes[-1], CHOSEN)
        yield Nodes(model, nodes, layers)
