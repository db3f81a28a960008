"""PyTorch: its fused attention, or matmul, softmax, matmul."""

from functools import partial
from itertools import cycle

import torch

from inputs import Array, swap_heads
from side import Job, Side

TYPES = {"f32": torch.float32, "f16": torch.float16, "bf16": torch.bfloat16}


def prepare(job: Job) -> Side:
    work, config = job.workload, job.config
    torch.set_num_threads(job.threads)
    torch.set_grad_enabled(False)

    def head_major(array: Array, capacity: int) -> torch.Tensor:
        sequences, tokens, heads, dim = array.shape
        room = torch.empty(sequences, heads, capacity, dim, dtype=TYPES[config.cache])
        return room[:, :, :tokens].copy_(torch.from_numpy(swap_heads(array)))

    mask = None
    if 1 < work.queries < work.tokens:  # its own causal mask starts at the first key
        hidden = torch.full((work.queries, work.tokens), -torch.inf, dtype=TYPES[config.cache])
        mask = hidden.triu(work.tokens - work.queries + 1)

    def new_cache() -> tuple[torch.Tensor, torch.Tensor]:
        keys = head_major(job.inputs.keys, work.capacity)
        if work.latent_dim:
            return keys, keys[..., : work.latent_dim]
        return keys, head_major(job.inputs.values, work.capacity)

    def attend(queries: torch.Tensor, keys: torch.Tensor, values: torch.Tensor) -> torch.Tensor:
        if config.method == "matmul":
            return torch.softmax((queries * work.dim**-0.5) @ keys.mT, dim=-1) @ values
        grouped = work.group > 1 and not config.folded
        return torch.nn.functional.scaled_dot_product_attention(
            queries, keys, values, mask, is_causal=work.queries == work.tokens, enable_gqa=grouped
        )

    def chained(queries: torch.Tensor, keys: torch.Tensor, values: torch.Tensor) -> torch.Tensor:
        for _ in range(work.chain):
            queries = attend(queries, keys, values)
        return queries

    queries = head_major(job.inputs.queries, work.queries)
    if config.folded:
        queries = queries.view(work.sequences, work.kv_heads, work.group, work.dim)
    layers = [(queries, *new_cache()) for _ in range(job.layers)]
    output = attend(*layers[-1]).float().numpy()
    return Side(
        f"{torch.__version__} ({torch.backends.cpu.get_cpu_capability().lower()})",
        output if config.folded else swap_heads(output),
        cycle([partial(chained, *layer) for layer in layers]),
        work.chain,
    )
