"""The three classes that make an attention backend in vLLM."""

import functools
from dataclasses import replace
from typing import Any

import torch
from vllm import envs
from vllm.config import VllmConfig, get_current_vllm_config
from vllm.model_executor.layers.attention import Attention
from vllm.v1.attention.backend import (
    AttentionImpl,
    AttentionMetadataBuilder,
    AttentionType,
    CommonAttentionMetadata,
    MultipleOf,
)
from vllm.v1.attention.backends.cpu_attn import CPUAttentionBackend
from vllm.v1.kv_cache_interface import AttentionSpec

from .. import ArgumentError, __version__, isa
from . import chosen_config, log
from ._pages import SMALLEST_PAGE, Format, Pages, page_size_for, page_tables
from ._step import Step, attend_packed, attend_paged

# Others have rules of their own for what a query sees, or write to the blocks themselves.
SERVED_SPECS = (
    "AttentionSpec",  # in 0.36, where only a layer's class tells the kinds apart
    "FullAttentionSpec",
    "SlidingWindowSpec",
    "ChunkedLocalAttentionSpec",
    "CrossAttentionSpec",
    "EncoderOnlyAttentionSpec",
)
UNSERVED_LAYERS = {"RSWAAttention", "StaticSinkAttention"}


def _refuse(what: str) -> ArgumentError:
    return ArgumentError(f"kvattn: it cannot serve {what}; go without that, or unset KVATTN_VLLM")


def _check_engine(kv_cache_dtype: str) -> None:
    config = get_current_vllm_config()
    cache, parallel = config.cache_config, config.parallel_config
    own_dtype = str(config.model_config.dtype).removeprefix("torch.")
    if kv_cache_dtype not in ("auto", own_dtype):
        raise ArgumentError(
            f"kvattn: vLLM's kv_cache_dtype is {kv_cache_dtype}, but KVATTN_VLLM names the cache's "
            f"format; pass --kv-cache-dtype {own_dtype}, or unset KVATTN_VLLM"
        )
    transfer = config.kv_transfer_config
    unserved = {
        "--kv-cache-dtype-skip-layers": cache.kv_cache_dtype_skip_layers,
        "a KV connector, which takes the blocks to be in vLLM's own format": (
            transfer is not None and transfer.is_kv_transfer_instance
        ),
        "--decode-context-parallel-size": parallel.decode_context_parallel_size > 1,
        "--prefill-context-parallel-size": parallel.prefill_context_parallel_size > 1,
        "VLLM_BATCH_INVARIANT": envs.VLLM_BATCH_INVARIANT,
    }
    for what, is_asked in unserved.items():
        if is_asked:
            raise _refuse(what)
    page_size_for(cache.block_size)


@functools.cache
def _announce(form: Format | None) -> None:
    """One line for each shape of layer, with what the setting came to."""
    what = "serves an encoder, which has no cache"
    if form is not None:
        page = torch.empty(1, SMALLEST_PAGE * form.token_bytes, dtype=torch.uint8)
        config = form.view(page, SMALLEST_PAGE).config
        what = (
            f"stores {config.key_cache_precision} keys and {config.value_cache_precision} values: "
            f"{form.token_bytes} bytes a token in a layer of {form.heads} x {form.key_dim}"
        )
    log.info("kvattn %s (%s) %s", __version__, isa(), what)


class Backend(CPUAttentionBackend):  # type: ignore[misc]
    """It keeps the name and the base class of vLLM's own, which some models ask for."""

    @staticmethod
    def get_supported_kernel_block_sizes(kv_cache_spec: object = None) -> list[MultipleOf]:
        # Not just powers of two: vLLM would split its blocks, and its CPU runner then zeroes the
        # wrong ones.
        return [MultipleOf(SMALLEST_PAGE)]

    @classmethod
    def get_supported_head_sizes(cls) -> list[int]:
        return []  # any

    @staticmethod
    def get_impl_cls() -> type["Layer"]:
        return Layer

    @staticmethod
    def get_builder_cls() -> type["StepBuilder"]:
        return StepBuilder

    @classmethod
    def customize_spec(cls, spec: AttentionSpec) -> AttentionSpec:
        if type(spec).__name__ not in SERVED_SPECS:
            raise _refuse(f"a layer whose cache is a {type(spec).__name__}")
        config = chosen_config(spec.dtype)
        form = Format(config, spec.num_kv_heads, spec.head_size, spec.head_size_v)
        _announce(form)
        return replace(spec, num_head_slots=1, state_content_bytes=form.token_bytes)


class StepBuilder(AttentionMetadataBuilder[Step]):  # type: ignore[misc]
    def __init__(
        self,
        kv_cache_spec: AttentionSpec,
        layer_names: list[str],
        vllm_config: VllmConfig,
        device: torch.device,
    ) -> None:
        super().__init__(kv_cache_spec, layer_names, vllm_config, device)
        for name in layer_names:
            layer = vllm_config.compilation_config.static_forward_context[name]
            if kinds := UNSERVED_LAYERS & {kind.__name__ for kind in type(layer).__mro__}:
                raise _refuse(f"{name}, which is a {kinds.pop()}")
        size = kv_cache_spec.block_size
        is_padded = kv_cache_spec.page_size_bytes != kv_cache_spec.unpadded_page_size_bytes
        if is_padded and page_size_for(size) != size:
            raise _refuse(f"{layer_names[0]} in padded blocks of {size} tokens, no power of two")

    def build(
        self,
        common_prefix_len: int,  # only a hint, for cascade attention
        common_attn_metadata: CommonAttentionMetadata,
        fast_build: bool = False,
    ) -> Step:
        common = common_attn_metadata
        requests = common.num_reqs
        return Step(
            query_starts=common.query_start_loc[: requests + 1],
            lengths=common.seq_lens[:requests],
            tables=page_tables(common.block_table_tensor[:requests], self.kv_cache_spec.block_size),
            slot_mapping=common.slot_mapping,
            causal=(
                common.causal.bool().tolist()
                if isinstance(common.causal, torch.Tensor)
                else bool(common.causal)
            ),
            mm_prefix_range=common.mm_req_doc_ranges,
        )


class Layer(AttentionImpl[Step]):  # type: ignore[misc]
    def __init__(
        self,
        num_heads: int,
        head_size: int,
        scale: float,
        num_kv_heads: int,
        alibi_slopes: list[float] | None,
        sliding_window: int | None,
        kv_cache_dtype: str,
        logits_soft_cap: float | None = None,
        attn_type: str = AttentionType.DECODER,
        kv_sharing_target_layer_name: str | None = None,  # vLLM hands over that layer's blocks
        sinks: torch.Tensor | None = None,
        **others: object,
    ) -> None:
        if unknown := [name for name, value in others.items() if value is not None]:
            raise _refuse(f"a layer with {', '.join(unknown)}")
        _check_engine(kv_cache_dtype)
        self.num_heads, self.num_kv_heads, self.head_size = num_heads, num_kv_heads, head_size
        self.scale, self.logits_soft_cap = float(scale), logits_soft_cap
        self.sliding_window = sliding_window
        self.kv_cache_dtype = kv_cache_dtype
        self.kv_sharing_target_layer_name = kv_sharing_target_layer_name
        self.alibi_slopes = None if alibi_slopes is None else [float(x) for x in alibi_slopes]
        self.sinks = sinks  # a parameter, which is loaded later
        self.is_encoder = attn_type in (AttentionType.ENCODER, AttentionType.ENCODER_ONLY)
        self._pages: Pages | None = None
        if self.is_encoder:
            _announce(None)

    def pages(self, layer: Attention, blocks: torch.Tensor) -> Pages:
        if self._pages is None or self._pages.blocks is not blocks:
            config = chosen_config(blocks.dtype)
            form = Format(config, self.num_kv_heads, self.head_size, layer.head_size_v)
            self._pages = Pages(layer.layer_name, form, blocks)
        return self._pages

    def do_kv_cache_update(
        self,
        layer: Attention,
        key: torch.Tensor,
        value: torch.Tensor,
        kv_cache: torch.Tensor,
        slot_mapping: torch.Tensor,
    ) -> None:
        if not self.is_encoder and kv_cache.numel():  # a warm-up has no cache yet
            self.pages(layer, kv_cache).store(key, value, slot_mapping)

    def forward(
        self,
        layer: Attention,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        kv_cache: torch.Tensor,
        attn_metadata: Step | None,
        output: torch.Tensor,
        output_scale: torch.Tensor | None = None,
        output_block_scale: torch.Tensor | None = None,
    ) -> torch.Tensor:
        if output_scale is not None or output_block_scale is not None:
            raise _refuse("a fused quantization of attention's output")
        if attn_metadata is None:  # a warm-up
            return output.zero_()
        options: dict[str, Any] = {
            "scale": self.scale,
            "softcap": self.logits_soft_cap,
            "alibi_slopes": self.alibi_slopes,
            "sinks": None if self.sinks is None else self.sinks.detach().float(),
        }
        if self.is_encoder:
            attend_packed(key, value, attn_metadata, query, output, self.sliding_window, options)
        else:
            view = self.pages(layer, kv_cache).view
            attend_paged(view, attn_metadata, query, output, self.sliding_window, options)
        return output
