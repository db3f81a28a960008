"""Stands in for the operators of `vllm._C` that a run on the CPU cannot do without.

PyPI has vLLM only as built for CUDA. With this folder in PYTHONPATH, each of vLLM's processes loads
this file as a plug-in. It replaces no operator that exists, and has no attention.
"""

from itertools import pairwise

import torch

library = torch.library.Library("_C", "FRAGMENT")


def init_cpu_memory_env(nodes: list[int]) -> None:
    """vLLM's binds the process's memory to NUMA nodes."""


def compute_slot_mapping_kernel_impl(
    query_starts: torch.Tensor,
    positions: torch.Tensor,
    tables: torch.Tensor,
    slots: torch.Tensor,
    block_size: int,
) -> None:
    """Finds each token's slot in the cache."""
    requests = torch.repeat_interleave(query_starts.diff().long())
    positions = positions[: len(requests)]
    blocks = tables[requests, positions // block_size].long()
    slots[: len(requests)] = blocks * block_size + positions % block_size


def rejection_greedy_sample_kernel_impl(
    out: torch.Tensor,
    draft_ends: torch.Tensor,
    drafts: torch.Tensor,
    best: torch.Tensor,
    bonus: torch.Tensor,
    is_greedy: torch.Tensor | None,
    longest_draft: int,
) -> None:
    """Gives each request the model's best tokens, up to the first that its draft did not guess."""
    assert is_greedy is None, "all requests must be greedy"
    for request, (first, end) in enumerate(pairwise([0, *draft_ends.tolist()])):
        guessed = int((drafts[first:end] == best[first:end]).cumprod(0).sum())
        found = torch.cat([best[first:end], bonus[request].view(1)])
        out[request, : guessed + 1] = found[: guessed + 1]


def causal_conv1d_update_cpu_vec(
    inputs: torch.Tensor,
    states: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None,
    activation: str | None,
    indices: torch.Tensor,
    query_starts: torch.Tensor | None,
    padding: int,
) -> torch.Tensor:
    """One token of LFM2's convolution. A state is its last inputs, as [dim][token]."""
    assert bias is None and activation is None and query_starts is None
    seen = torch.cat([states[indices], inputs[..., None]], dim=-1)
    states[indices] = seen[..., 1:]
    return (seen * weight).sum(-1)


WRITTEN = {
    causal_conv1d_update_cpu_vec: ["states"],
    init_cpu_memory_env: [],
    compute_slot_mapping_kernel_impl: ["slots"],
    rejection_greedy_sample_kernel_impl: ["out"],
}


def register() -> None:
    for function, written in WRITTEN.items():
        name = function.__name__
        if not hasattr(torch.ops._C, name):
            library.define(name + torch.library.infer_schema(function, mutates_args=written))
            library.impl(name, function, "CompositeExplicitAutograd")
