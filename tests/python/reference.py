"""Attention and indexers in float64 NumPy, and inputs for them."""

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.floating]


def normal(*shape: int, seed: int = 0) -> NDArray[np.float32]:
    return np.random.default_rng([seed, *shape]).standard_normal(shape, np.float32)


def causal_mask(queries: int, keys: int) -> NDArray[np.bool_]:
    return np.tri(queries, keys, keys - queries, dtype=bool)[:, None]


def scores_of(q: Floats, k: Floats, scale: float | None = None) -> Floats:
    """From [token][head][dim] to [query][head][key]."""
    keys = np.repeat(k.astype(np.float64), q.shape[1] // k.shape[1], axis=1)
    return np.einsum("qhd,khd->qhk", q, keys) * (scale or q.shape[2] ** -0.5)


def weights_of(
    scores: Floats, mask: NDArray[np.bool_] | bool, sinks: Floats | None = None
) -> Floats:
    terms = np.exp(scores) * mask
    return terms / (terms.sum(-1, keepdims=True) + (0 if sinks is None else np.exp(sinks)[:, None]))


def outputs_of(weights: Floats, v: Floats) -> Floats:
    return np.einsum("qhk,khd->qhd", weights, np.repeat(v, weights.shape[1] // v.shape[1], axis=1))


def attention(
    q: Floats, k: Floats, v: Floats, mask: NDArray[np.bool_] | bool | None = None
) -> Floats:
    """It is causal unless there is a mask."""
    return outputs_of(
        weights_of(scores_of(q, k), causal_mask(len(q), len(k)) if mask is None else mask), v
    )


def assert_close(ours: object, right: object, tolerance: float = 2e-5) -> None:
    np.testing.assert_allclose(np.asarray(ours), np.asarray(right), atol=tolerance, rtol=0)


def index_scores(
    q: Floats,
    k: Floats,
    weights: Floats | None = None,
    *,
    scale: float = 1,
    relu: bool = True,
    lists: int = 1,
) -> Floats:
    """An indexer's, as [query][list][key], with no key hidden."""
    products = scores_of(q, k, scale)
    terms = np.maximum(products, 0) if relu else products
    if weights is not None:
        terms = terms * weights[..., None]
    return terms.reshape(len(q), lists, q.shape[1] // lists, len(k)).sum(2)


def best(scores: Floats, count: int) -> NDArray[np.intp]:
    """Where the highest scores above -inf are: rising, and then -1."""
    chosen = np.full((*scores.shape[:-1], count), -1)
    for place in np.ndindex(scores.shape[:-1]):
        order = np.argsort(-scores[place], kind="stable")[:count]
        visible = np.sort(order[scores[place][order] > -np.inf])
        chosen[place][: len(visible)] = visible
    return chosen
