"""Draws attention nodes of any shape, mask and row lists, to search for one that kvattn slows."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from attention_graph import Cells, Heads

CACHE_TYPES = ["f16", "f32", "bf16", "q8_0", "q4_0", "q4_1", "q5_0", "q5_1", "iq4_nl", "f8_e4m3"]
MASKS = ["all", "causal", "window", "chats", "scattered", "same scattered", "blocks"]
MOST_PRODUCTS = 1 << 29  # with hidden keys, so that stock ends soon


@dataclass(frozen=True)
class RandomNode:
    heads: Heads
    types: tuple[str, str]
    cells: Cells
    name: str


def draw_mask(
    random: np.random.Generator, kind: str, shape: tuple[int, int, int, int]
) -> NDArray[np.bool_]:
    _, _, queries, columns = shape
    one_in = int(random.choice([2, 3, 4, 8, 16, 64]))
    behind = (columns - queries + np.arange(queries))[:, None] - np.arange(columns)
    masks = {
        "all": lambda: np.array(True),
        "causal": lambda: behind >= 0,
        "window": lambda: (behind >= 0) & (behind < max(128, columns // one_in)),
        "chats": lambda: behind % one_in == 0,
        "scattered": lambda: random.integers(one_in, size=shape, dtype=np.uint8) == 0,
        "same scattered": lambda: random.integers(one_in, size=columns) == 0,
        "blocks": lambda: np.repeat(
            random.integers(one_in, size=(*shape[:3], columns // 32)) == 0, 32, axis=3
        ),
    }
    visible = np.broadcast_to(masks[kind](), shape).copy()  # type: ignore[no-untyped-call]
    visible[..., -1] |= ~visible.any(axis=3)
    return visible


def draw_lists(
    random: np.random.Generator, kind: str, sequences: int, columns: int
) -> NDArray[np.int32]:
    rows = np.arange(sequences * columns, dtype=np.int32)
    if kind == "shuffled":
        return random.permutation(rows).reshape(sequences, columns)
    if kind == "interleaved":
        return rows.reshape(columns, sequences).T.copy()
    return rows.reshape(sequences, columns)


def draw_node(seed: int) -> RandomNode:
    random = np.random.default_rng(seed)

    def one_of(*numbers: int) -> int:
        return int(random.choice(numbers))

    while True:
        kv = one_of(1, 2, 3, 4, 8)
        heads = Heads(kv * one_of(1, 1, 2, 3, 4, 8, 16), kv, one_of(64, 64, 128, 128, 256))
        sequences, queries = one_of(1, 1, 2, 4), one_of(1, 1, 1, 2, 5, 16, 64, 200, 512)
        columns = one_of(128, 128, 256, 512, 2048, 8192)
        products = sequences * queries * heads.query * columns * heads.dim
        if queries <= columns and products <= MOST_PRODUCTS:
            break
    keys = str(random.choice(["f16"] * 8 + CACHE_TYPES))
    types = (keys, keys if random.random() < 0.8 else str(random.choice(CACHE_TYPES)))
    mask = str(random.choice(MASKS))
    mask_heads = one_of(heads.query, kv) if random.random() < 0.1 else 1
    visible = draw_mask(random, mask, (sequences, mask_heads, queries, columns))
    order = str(random.choice(["none", "none", "in order", "interleaved", "shuffled"]))
    lists = None if order == "none" else draw_lists(random, order, sequences, columns)
    is_computed = bool(random.random() < 0.15)
    room = columns if lists is None else sequences * columns
    written = None
    if random.random() < 0.5:  # which gives a coarse cache its exact tokens
        rows = draw_lists(random, "in order", sequences, columns) if lists is None else lists
        written = rows[:, -queries:].ravel().astype(np.int64)
    name = (
        f"{heads.query} / {kv} heads of {heads.dim}, {'/'.join(types)}, {sequences} x {queries} "
        f"queries, {columns} keys, mask: {mask} ({visible.mean():.0%}, {mask_heads} heads"
        f"{', computed' if is_computed else ''}), lists: {order}"
        f"{'' if written is None else ', with writes'}"
    )
    return RandomNode(heads, types, Cells(visible, room, lists, written, is_computed), name)
