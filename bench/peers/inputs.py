"""Random inputs and their float64 attention, in memory that the workers map."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from workloads import Workload

Array = NDArray[Any]


class Inputs(NamedTuple):
    """Each is float32, as [sequence][token][head][dim]."""

    queries: Array
    keys: Array
    values: Array


@dataclass(frozen=True)
class Problem:
    workload: Workload
    files: list[str]  # the inputs, then the right output, in NumPy's format


def reference(workload: Workload, inputs: Inputs) -> Array:
    """Causal attention of each sequence's last tokens, in float64."""
    hidden = ~np.tri(workload.queries, workload.tokens, workload.tokens - workload.queries, bool)
    output = np.empty((*inputs.queries.shape[:-1], workload.value_dim))
    for sequence, head in np.ndindex(workload.sequences, workload.kv_heads):
        group = np.s_[sequence, :, head * workload.group : (head + 1) * workload.group]
        queries = inputs.queries[group].reshape(-1, workload.dim).astype(np.float64)
        scores = queries @ inputs.keys[sequence, :, head].T.astype(np.float64)
        weights = np.exp(scores / np.sqrt(workload.dim))
        weights[np.repeat(hidden, workload.group, axis=0)] = 0
        sums = weights @ inputs.values[sequence, :, head].astype(np.float64)
        output[group] = (sums / weights.sum(1, keepdims=True)).reshape(output[group].shape)
    return output


@contextmanager
def make_problem(workload: Workload, seed: int = 0) -> Iterator[Problem]:
    """Draws N(0, 1) inputs. The files are in memory, so that no disk is busy during a timing."""
    generator = np.random.default_rng(seed)

    def draw(tokens: int, heads: int) -> Array:
        shape = (workload.sequences, tokens, heads, workload.dim)
        return generator.standard_normal(shape, np.float32)

    def share(array: Array) -> int:
        descriptor = os.memfd_create("kvattn-peers")
        with open(descriptor, "wb", closefd=False) as file:
            np.save(file, array)
        return descriptor

    inputs = Inputs(
        draw(workload.queries, workload.query_heads),
        draw(workload.tokens, workload.kv_heads),
        draw(workload.tokens, workload.kv_heads),
    )
    if workload.latent_dim:
        inputs = inputs._replace(values=inputs.keys[..., : workload.latent_dim].copy())
    descriptors = [share(array) for array in (*inputs, reference(workload, inputs))]
    del inputs
    try:
        yield Problem(workload, [f"/proc/{os.getpid()}/fd/{number}" for number in descriptors])
    finally:
        for descriptor in descriptors:
            os.close(descriptor)


def swap_heads(array: Array) -> Array:
    """Turns [sequence][token][head][dim] into [sequence][head][token][dim], or back."""
    return array.swapaxes(1, 2)
