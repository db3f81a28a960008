"""The shapes that every side is timed on."""

from dataclasses import dataclass, replace


@dataclass(frozen=True)
class Workload:
    """One layer's attention. `tokens` includes the queries' own."""

    name: str
    sequences: int
    query_heads: int
    kv_heads: int
    dim: int
    tokens: int
    capacity: int
    queries: int = 1
    cold_bytes: int = 0  # what a side must read before it returns to a layer
    chain: int = 1  # attentions in one call, which spread the cost of calling from Python
    latent_dim: int = 0  # for MLA: the values are so many of the keys' first dims

    @property
    def value_dim(self) -> int:
        return self.latent_dim or self.dim

    @property
    def group(self) -> int:
        return self.query_heads // self.kv_heads

    @property
    def is_prefill(self) -> bool:
        return self.queries > 1

    def layers(self, bits: int) -> int:
        """How many caches of this width to take in turn."""
        sides = 1 if self.latent_dim else 2
        layer_bytes = sides * self.sequences * self.tokens * self.kv_heads * self.dim * bits // 8
        return self.cold_bytes // layer_bytes + 1

    def for_screening(self) -> "Workload":
        """About a quarter of the work, unless there is little already."""
        if self.chain > 1:
            return self
        if self.queries == self.tokens:
            half = self.tokens // 2
            return replace(self, tokens=half, capacity=half, queries=half)
        smaller = replace(self, cold_bytes=self.cold_bytes // 4)
        if self.sequences >= 4:
            return replace(smaller, sequences=self.sequences // 4)
        return replace(smaller, tokens=self.tokens // 4, capacity=self.tokens // 4)


COLD = 256 << 20

WORKLOADS = {
    workload.name: workload
    for workload in (
        Workload("falcon-40b", 1, 128, 8, 64, 18725, 18725, cold_bytes=COLD),
        Workload("llama3-8b", 1, 32, 8, 128, 32768, 32768, cold_bytes=COLD),
        Workload("llama2-7b", 24, 32, 32, 128, 1024, 1024, cold_bytes=COLD),
        Workload("whisper-cross", 2, 6, 6, 64, 1500, 1500, chain=32),
        Workload("whisper-self", 2, 6, 6, 64, 21, 128, chain=32),
        Workload("prefill", 1, 32, 8, 128, 2048, 2048, queries=2048),
        Workload("chunk", 1, 32, 8, 128, 8192, 8192, queries=256),
        Workload("mla", 1, 128, 1, 576, 8192, 8192, cold_bytes=COLD, latent_dim=512),
    )
}
