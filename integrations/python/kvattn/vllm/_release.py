"""Checks that the installed vLLM has the hooks that the backend relies on."""

import importlib
import inspect
from collections.abc import Iterator

from .._errors import Error

TESTED = "0.31"

_CPU = "vllm.v1.attention.backends.cpu_attn"

# The arguments or fields that each hook must have. It may have more.
NEEDED = {
    "vllm.v1.attention.backends.registry:register_backend": "backend class_path",
    "vllm.v1.attention.backend:AttentionBackend.customize_spec": "spec",
    "vllm.v1.attention.backend:CommonAttentionMetadata": (
        "num_reqs query_start_loc seq_lens block_table_tensor slot_mapping causal mm_req_doc_ranges"
    ),
    "vllm.v1.kv_cache_interface:AttentionSpec": (
        "block_size num_kv_heads head_size head_size_v num_head_slots state_content_bytes"
    ),
    f"{_CPU}:CPUAttentionBackend.supported_kv_cache_layouts": "",
}

# These must have no others: a new one would ask for something that the backend does not do.
EXACT = {
    f"{_CPU}:CPUAttentionMetadataBuilder.build": (
        "self common_prefix_len common_attn_metadata fast_build"
    ),
    f"{_CPU}:CPUAttentionBackendImpl.forward": (
        "self layer query key value kv_cache attn_metadata output output_scale output_block_scale"
    ),
    f"{_CPU}:CPUAttentionBackendImpl.do_kv_cache_update": (
        "self layer key value kv_cache slot_mapping"
    ),
}


def _differences() -> Iterator[str]:
    for path, known in (NEEDED | EXACT).items():
        module, name = path.split(":")
        try:
            hook = importlib.import_module(module)
            for part in name.split("."):
                hook = getattr(hook, part)
        except (ImportError, AttributeError) as error:
            yield f"{name} cannot be had ({error})"
            continue
        found = list(inspect.signature(hook).parameters)  # type: ignore[arg-type]
        if missing := [each for each in known.split() if each not in found]:
            yield f"{name} lacks {', '.join(missing)}"
        elif path in EXACT and found != known.split():
            yield f"{name} takes ({', '.join(found)})"


def check_hooks() -> None:
    if differences := "; ".join(_differences()):
        release = importlib.import_module("vllm").__version__
        raise Error(
            f"kvattn: the hooks of vLLM {release} are not those that this kvattn knows: "
            f"{differences}. Use vLLM {TESTED}, or unset KVATTN_VLLM"
        )
