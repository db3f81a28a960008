"""Times kvattn.torch against torch's scaled_dot_product_attention: calls, and whole encoders."""

import argparse
import random
import statistics
import time
import timeit
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import islice
from typing import Any
from unittest import mock

import torch
import transformers
from torch.nn.functional import scaled_dot_product_attention as stock

from kvattn import _core
from kvattn.torch import route_sdpa, scaled_dot_product_attention

TYPES = {"f32": torch.float32, "bf16": torch.bfloat16, "f16": torch.float16}
Turn = Callable[[], object]


@dataclass
class Case:
    items: int
    heads: int
    queries: int
    keys: int
    dim: int = 64
    group: int = 1  # query heads for each KV head
    mask: str = "none"
    layout: str = "tokens"  # the axis after the batch's, or "dims" for keys that are transposed

    def call(self, dtype: torch.dtype) -> tuple[list[Any], dict[str, Any]]:
        def tensor(heads: int, tokens: int) -> torch.Tensor:
            if self.layout == "tokens":
                return torch.randn(self.items, tokens, heads, self.dim, dtype=dtype).transpose(1, 2)
            return torch.randn(self.items, heads, tokens, self.dim, dtype=dtype)

        key, value = (tensor(self.heads // self.group, self.keys) for _ in range(2))
        if self.layout == "dims":
            key = key.mT.contiguous().mT
        tensors = [tensor(self.heads, self.queries), key, value, self.make_mask(dtype)]
        return tensors, {"is_causal": self.mask == "causal", "enable_gqa": self.group > 1}

    def make_mask(self, dtype: torch.dtype) -> torch.Tensor | None:
        if self.mask == "bias":
            return torch.randn(1, self.heads, self.queries, self.keys, dtype=dtype)
        if self.mask == "random":
            return torch.rand(self.items, 1, self.queries, self.keys) < 0.8
        lengths = torch.linspace(0.6, 1, self.items).view(-1, 1, 1, 1) * self.keys
        padding = torch.arange(self.keys) < lengths
        if self.mask == "full padding":
            return padding.repeat(1, 1, self.queries, 1)
        return padding if self.mask == "padding" else None


ENCODERS = {
    "BERT-base, 8 x 128": Case(8, 12, 128, 128),
    "BERT-base, 8 x 128, padded": Case(8, 12, 128, 128, mask="full padding"),
    "BERT-base, 512": Case(1, 12, 512, 512),
    "ViT-B/16, 197": Case(1, 12, 197, 197),
    "ViT-L/14, 577": Case(1, 16, 577, 577),
    "Whisper-small, 1500": Case(1, 12, 1500, 1500),
}


def speedup(theirs: Turn, ours: Turn, rounds: int, least: float = 0.002) -> tuple[float, float]:
    """The median ratio of their times, by turns of `least` seconds or more, and torch's time."""

    def seconds(turn: Turn, repeats: int) -> float:
        start = time.perf_counter()
        for _ in range(repeats):
            turn()
        return (time.perf_counter() - start) / repeats

    theirs(), ours()
    repeats = int(least / seconds(theirs, 1)) + 1
    pairs = [(seconds(theirs, repeats), seconds(ours, repeats)) for _ in range(rounds)]
    return statistics.median(a / b for a, b in pairs), statistics.median(a for a, _ in pairs)


def sides(case: Case, dtype: torch.dtype, arithmetic: Any) -> tuple[Turn, Turn]:  # noqa: ANN401
    tensors, options = case.call(dtype)
    ours = partial(scaled_dot_product_attention, arithmetic=arithmetic)
    return partial(stock, *tensors, **options), partial(ours, *tensors, **options)


def encoders(dtype: torch.dtype, options: argparse.Namespace) -> None:
    for name, case in ENCODERS.items():
        ratio, seconds = speedup(*sides(case, dtype, options.arithmetic), rounds=11)
        print(f"{name}: {ratio:.2f}x; torch takes {seconds * 1e3:.2f} ms", flush=True)


def random_cases(rng: random.Random) -> Iterator[Case]:
    lengths = [1, 2, 4, 7, 16, 33, 49, 64, 77, 128, 197, 512, 1500, 4096]
    while True:
        heads, queries = rng.choice([1, 2, 4, 8, 12, 32]), rng.choice([1, 1, *lengths])
        case = Case(
            items=rng.choice([1, 1, 1, 2, 8, 64, 512]),
            heads=heads,
            queries=queries,
            keys=rng.choice([queries, rng.choice(lengths)]),
            dim=rng.choice([4, 8, 16, 26, 32, 40, 63, 64, 64, 64, 80, 128, 128, 256, 512]),
            group=rng.choice([1, 1, 1, min(heads, 4)]),
            mask=rng.choice(["none"] * 3 + ["causal", "padding", "full padding", "random", "bias"]),
            layout=rng.choice(["tokens"] * 4 + ["heads"] * 4 + ["dims"]),
        )
        pairs = case.items * heads * (queries + 8) * (case.keys + 8)
        if pairs * (case.dim + 32) < 5e8:
            yield case


def sweep(dtype: torch.dtype, options: argparse.Namespace) -> None:
    """Random shapes. Those that go to torch are apart: they show what the choice costs."""
    kept, added = [], []
    for case in islice(random_cases(random.Random(options.seed)), options.cases):
        theirs, ours = sides(case, dtype, options.arithmetic)
        with mock.patch.object(_core, "attend", wraps=_core.attend) as attend:
            ours()
        ratio, seconds = speedup(theirs, ours, rounds=5, least=0.0005)
        if attend.called:
            kept.append((ratio, f"{case}; torch takes {seconds * 1e6:.0f} us"))
        else:
            added.append(seconds / ratio - seconds)
    print(f"{len(kept)} kept, with a median of {statistics.median(r for r, _ in kept):.2f}x")
    for ratio, text in sorted(kept)[:5]:
        print(f"  {ratio:.2f}x {text}")
    if added:
        print(f"{len(added)} left to torch, for {statistics.median(added) * 1e6:.1f} us more")


def whole_models() -> Iterator[tuple[str, torch.nn.Module, list[Any]]]:
    """With random weights, which take as long as trained ones."""
    hf: Any = transformers
    bert = hf.BertModel(hf.BertConfig())
    for tokens in (16, 128, 512):
        yield f"BERT-base, {tokens}", bert, [torch.randint(1000, (1, tokens))]
    yield "ViT-B/16, 197", hf.ViTModel(hf.ViTConfig()), [torch.randn(1, 3, 224, 224)]
    base = {"d_model": 512, "encoder_layers": 6, "encoder_attention_heads": 8}
    config = hf.WhisperConfig(**base, encoder_ffn_dim=2048, decoder_attention_heads=8)
    yield "Whisper-base, 1500", hf.WhisperModel(config).encoder, [torch.randn(1, 80, 3000)]
    layer = torch.nn.TransformerEncoderLayer(512, 8, batch_first=True)
    encoder = torch.nn.TransformerEncoder(layer, 6)
    for tokens in (16, 2048):
        yield f"nn.TransformerEncoder, {tokens}", encoder, [torch.randn(1, tokens, 512)]
    padding = torch.arange(128) >= torch.tensor([[16], [48], [64], [128]])
    yield "The same, 4 x 128, half padding", encoder, [torch.randn(4, 128, 512), None, padding]


def models(dtype: torch.dtype, options: argparse.Namespace) -> None:
    def routed(turn: Turn) -> None:
        with route_sdpa(arithmetic=options.arithmetic):
            turn()

    tensor = torch.ones(1)
    views = partial(timeit.timeit, tensor.t, number=1000)
    ratio, seconds = speedup(views, partial(routed, views), rounds=11)
    print(f"routing adds {(seconds / ratio - seconds) * 1e3:.2f} us to any other operation")
    for name, model, inputs in whole_models():
        first = inputs[0].to(dtype) if inputs[0].is_floating_point() else inputs[0]
        turn = partial(model.to(dtype).eval(), first, *inputs[1:])
        ratio, seconds = speedup(turn, partial(routed, turn), rounds=7, least=0.05)
        print(f"{name}: {ratio:.2f}x; without routing it takes {seconds * 1e3:.0f} ms", flush=True)


def main() -> None:
    parts = {each.__name__: each for each in (encoders, sweep, models)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=parts)
    parser.add_argument("--types", nargs="+", choices=TYPES, default=["f32", "bf16"])
    parser.add_argument("--arithmetic", default="exact")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--cases", type=int, default=1000, help="of the sweep")
    parser.add_argument("--seed", type=int, default=0, help="of the sweep")
    options = parser.parse_args()
    torch.set_num_threads(options.threads)
    with torch.inference_mode():
        for name in options.types:
            print(name)
            parts[options.part](TYPES[name], options)


if __name__ == "__main__":
    main()
