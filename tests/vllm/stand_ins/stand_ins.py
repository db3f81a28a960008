"""Stands in for the operators of `vllm._C` that a run on the CPU cannot do without.

PyPI has vLLM only as built for CUDA. With this folder in PYTHONPATH, each of vLLM's processes loads
this file as a plug-in. It replaces no operator that exists, and has no attention.
"""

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


WRITTEN = {init_cpu_memory_env: [], compute_slot_mapping_kernel_impl: ["slots"]}


def register() -> None:
    for function, written in WRITTEN.items():
        name = function.__name__
        if not hasattr(torch.ops._C, name):
            library.define(name + torch.library.infer_schema(function, mutates_args=written))
            library.impl(name, function, "CompositeExplicitAutograd")
