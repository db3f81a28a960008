"""The configurations that are tried for each library."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from itertools import product
from pathlib import Path

from ggml_folders import GgmlFolder
from workloads import Workload

OURS = "kvattn"
BITS = {
    **dict.fromkeys(["f32"], 32),
    **dict.fromkeys(["f16", "bf16"], 16),
    **dict.fromkeys(["u8", "i8", "q8_0"], 8),
    **dict.fromkeys(["u4", "i4", "q4_0"], 4),
}


@dataclass(frozen=True)
class Config:
    library: str
    cache: str  # the type of keys and values: a key of BITS
    method: str
    appends: bool = False  # whether the time includes storing the new tokens
    folded: bool = False  # the query heads of a KV head are passed as one head's queries
    head_major: bool = False  # ggml: in place of llama.cpp's token-major cache
    padding: int = 0  # ggml: there is a mask, and masked tokens make the length a multiple of this
    by_token: bool = False  # OpenVINO: scales for each token's keys, not each channel's
    bf16_compute: bool = False  # OpenVINO
    one_thread: bool = False

    @property
    def bits(self) -> int:
        return BITS[self.cache]

    def __str__(self) -> str:
        flags = [name.replace("_", " ") for name, value in vars(self).items() if value is True]
        flags += [f"padded to {self.padding}"] if self.padding else []
        return ", ".join([f"{self.cache} {self.method}", *flags])


def has_bf16() -> bool:
    return not {"avx512_bf16", "amx_bf16", "bf16"}.isdisjoint(
        Path("/proc/cpuinfo").read_text().split()
    )


def either(possible: bool) -> list[bool]:
    return [False, True] if possible else [False]


def can_fold(workload: Workload) -> bool:
    return workload.group > 1 and not workload.is_prefill


def kvattn(workload: Workload) -> Iterator[Config]:
    caches = ["bf16"] if workload.is_prefill else ["f16", "bf16", "u8", "u4"]
    for cache, appends in product(caches, either(True)):
        yield Config(OURS, cache, "latent" if workload.latent_dim else "tiled", appends)


def flash_paddings(folder: GgmlFolder, workload: Workload) -> list[int]:
    """ik_llama.cpp's kernels need a mask and a multiple of 32, and take longer steps if they can.
    Its programs pad to 256."""
    if not folder.is_old:
        return [0]
    if workload.tokens < 256:
        return [32]
    return [256] if workload.tokens % 256 == 0 else [32, 256]


def matmul_paddings(folder: GgmlFolder, workload: Workload) -> list[int]:
    """Without padding, ik_llama.cpp's products can be wrong."""
    if workload.tokens % 32 == 0:
        return [0]
    return [32] if folder.is_old else [0, 32]


def ggml(folder: GgmlFolder, workload: Workload) -> Iterator[Config]:
    for cache, head_major in product(
        ["f16", "bf16", "q8_0", "q4_0"], either(workload.kv_heads > 1)
    ):
        base = Config(folder.name, cache, "flash", head_major=head_major)
        if cache != "bf16" or not folder.is_old or has_bf16():  # else it aborts
            for folded, padding in product(
                either(can_fold(workload)), flash_paddings(folder, workload)
            ):
                yield replace(base, folded=folded, padding=padding)
        if base.bits == 16:  # the values are transposed, which rules out blocks
            for padding in matmul_paddings(folder, workload):
                yield replace(base, method="matmul", folded=can_fold(workload), padding=padding)


def torch(workload: Workload) -> Iterator[Config]:
    methods = ["sdpa"] if workload.is_prefill else ["sdpa", "matmul"]
    for cache, method in product(["f32", "f16", "bf16"], methods):
        yield Config("torch", cache, method, folded=can_fold(workload))


def onnxruntime(workload: Workload) -> Iterator[Config]:
    if workload.latent_dim:
        return
    for cache, method in product(["f32", "f16", "i8", "i4"], ["gqa", "gqa-no-flash"]):
        yield Config("onnxruntime", cache, method, appends=True)
    if not workload.is_prefill:
        yield Config("onnxruntime", "f32", "mha", folded=can_fold(workload))


def openvino(workload: Workload) -> Iterator[Config]:
    if workload.latent_dim:
        return
    # A state cannot be cut back to a chunk's past without being filled again.
    methods = ["paged"] if 1 < workload.queries < workload.tokens else ["paged", "stateful"]
    for bf16 in either(has_bf16()):
        for cache, method in product(["bf16" if bf16 else "f16", "u8", "u4"], methods):
            base = Config("openvino", cache, method, appends=True, bf16_compute=bf16)
            for by_token in either(method == "paged" and base.bits < 16):
                yield replace(base, by_token=by_token)
        if not workload.is_prefill:
            cache = "bf16" if bf16 else "f32"
            yield Config(
                "openvino", cache, "stateless", folded=can_fold(workload), bf16_compute=bf16
            )


Peer = Callable[[Workload], Iterator[Config]]

# Each of these has a side_*.py of its own. Any other peer is a ggml.
PACKAGES: dict[str, Peer] = {"torch": torch, "onnxruntime": onnxruntime, "openvino": openvino}


def candidates(peer: Peer, workload: Workload) -> list[Config]:
    configs = [c for c in peer(workload) if c.bits >= 16 or not workload.is_prefill]
    # kvattn runs tiny calls on one thread, so the peers may too.
    return [replace(c, one_thread=one) for c in configs for one in either(workload.tokens < 64)]
