"""One of vLLM's attention layers with its blocks, driven as vLLM's model runner drives it."""

from collections.abc import Callable, Sequence

import torch
from vllm.config import VllmConfig
from vllm.forward_context import set_forward_context
from vllm.model_executor.layers.attention import Attention
from vllm.v1.attention.backend import CommonAttentionMetadata

Run = Callable[[torch.Tensor, torch.Tensor, torch.Tensor], torch.Tensor]


class Driver:
    """Each sequence gets scattered blocks."""

    def __init__(self, config: VllmConfig, layer: Attention, sequences: int, tokens: int) -> None:
        self.config, self.layer = config, layer
        backend = layer.get_attn_backend()
        spec = backend.customize_spec(layer.get_kv_cache_spec(config))
        self.block_size = spec.block_size
        blocks = sequences * -(-tokens // spec.block_size)
        shape = (blocks, spec.num_heads, spec.block_size, spec.state_content_size_bytes)
        layer.kv_cache = torch.zeros(shape, dtype=torch.uint8).view(spec.dtype)
        order = torch.randperm(blocks, generator=torch.Generator().manual_seed(0))
        self.tables = order.view(sequences, -1)
        self.builder = backend.get_builder_cls()(spec, [layer.layer_name], config, "cpu")

    def step(self, lengths: Sequence[int], counts: Sequence[int]) -> Run:
        """Prepares a step that has each sequence's last `counts` tokens."""
        size, name = self.block_size, self.layer.layer_name
        every_slot = (self.tables[:, :, None] * size + torch.arange(size)).flatten(1)
        slots = torch.cat(
            [row[end - n : end] for row, end, n in zip(every_slot, lengths, counts, strict=True)]
        )
        starts = torch.tensor([0, *counts]).cumsum(0).int()
        ends = torch.tensor(lengths, dtype=torch.int32)
        common = CommonAttentionMetadata(
            query_start_loc=starts,
            query_start_loc_cpu=starts,
            seq_lens=ends,
            seq_lens_cpu_upper_bound=ends,
            num_reqs=len(counts),
            num_actual_tokens=sum(counts),
            max_query_len=max(counts),
            max_seq_len=max(lengths),
            block_table_tensor=self.tables.int(),
            slot_mapping=slots,
        )
        metadata = {name: self.builder.build(0, common)}

        def run(queries: torch.Tensor, keys: torch.Tensor, values: torch.Tensor) -> torch.Tensor:
            with set_forward_context(metadata, self.config, slot_mapping={name: slots}):
                out: torch.Tensor = self.layer(queries, keys, values)
            return out.view(len(queries), self.layer.num_heads, -1)

        return run

    def fill(self, keys: torch.Tensor, values: torch.Tensor) -> None:
        """Stores the same first tokens in every sequence, and attends to nothing."""
        size, layer = self.block_size, self.layer
        for table in self.tables:
            slots = (table[:, None] * size + torch.arange(size)).flatten()[: len(keys)]
            layer.impl.do_kv_cache_update(layer, keys, values, layer.kv_cache, slots)
