"""Measures transformers with kvattn and without, and one call. Start scripts/bench-python.sh."""

import argparse
import functools
import json
import statistics
import time
import timeit
from collections.abc import Callable, Mapping
from importlib.metadata import version
from pathlib import Path
from typing import Any

import accuracy
import numpy as np
import sparse
import torch
from transformers import (
    AutoModelForCausalLM,
    ContinuousBatchingConfig,
    DynamicCache,
    GenerationConfig,
    StaticCache,
)

import kvattn
from kvattn.transformers import enable, make_cache, usage

STEPS = 4  # in a turn
DOCUMENT, QUESTION = 4000, 20  # tokens
Turn = Callable[[], object]
Ratios = dict[str, list[float]]  # by stock cache: its time over kvattn's, in each round


def by_turns(sides: Mapping[str, Turn], rounds: int) -> dict[str, list[float]]:
    times: dict[str, list[float]] = {name: [] for name in sides}
    for _ in range(rounds):
        for name, turn in sides.items():
            start = time.perf_counter()
            turn()
            times[name].append(time.perf_counter() - start)
    return times


def report(case: str, times: Mapping[str, list[float]], steps: int) -> Ratios:
    """Gives kvattn's speed over each other side's: the median of the rounds, and their range."""
    print(f"{case}: kvattn takes {statistics.median(times['kvattn']) / steps * 1e3:.1f} ms")
    found = {}
    for name in [each for each in times if each != "kvattn"]:
        ratios = [theirs / ours for theirs, ours in zip(times[name], times["kvattn"], strict=True)]
        spread = f"{min(ratios):.2f}-{max(ratios):.2f}"
        print(f"  {statistics.median(ratios):.2f}x ({spread}) the speed of {name}", flush=True)
        found[name] = ratios
    return found


class Bench:
    def __init__(self, load: Callable[[str | None], Any], config: str) -> None:
        """`load` takes the name of an attention, or None for stock's default."""
        self.stock, self.ours = load(None), load("kvattn")
        # Both sides read the same memory for their weights.
        self.ours.load_state_dict(self.stock.state_dict(), assign=True)
        self.config = config

    def ids(self, tokens: int) -> torch.Tensor:
        return torch.randint(self.stock.config.vocab_size, (1, tokens))

    def prompt(self, tokens: int, rounds: int) -> Ratios:
        ids = self.ids(tokens)
        sides = {
            "kvattn": lambda: self.ours(
                ids, cache=make_cache(self.ours, self.config), logits_to_keep=1
            ),
            "DynamicCache": lambda: self.stock(ids, logits_to_keep=1),
        }
        return report(f"a prompt of {tokens} tokens", by_turns(sides, rounds), 1)

    def packed(self, tokens: int, rounds: int) -> Ratios:
        """Texts of 125 tokens, end to end in one row."""
        ids, positions = self.ids(tokens), torch.arange(tokens)[None] % 125
        sides = {
            name: functools.partial(
                model, ids, position_ids=positions, use_cache=False, logits_to_keep=1
            )
            for name, model in (("kvattn", self.ours), ("SDPA", self.stock))
        }
        return report(f"{tokens} tokens of packed texts", by_turns(sides, rounds), 1)

    def batch(self, tokens: int, rounds: int) -> Ratios:
        """The whole of `generate_batch`, for 16 requests that share the tokens and add 16 each."""
        prompts = self.ids(tokens // 16 * 16).view(16, -1).tolist()

        def serve(model: Any) -> None:  # noqa: ANN401
            settings = GenerationConfig(max_new_tokens=16, do_sample=False, eos_token_id=-1)  # type: ignore[no-untyped-call]
            sizes = ContinuousBatchingConfig(
                page_size=256, num_blocks=tokens // 256 + 48, max_batch_tokens=512
            )
            results = model.generate_batch(prompts, settings, sizes).values()
            assert [len(each.generated_tokens) for each in results] == [16] * 16

        sides = {"kvattn": lambda: serve(self.ours), "SDPA": lambda: serve(self.stock)}
        return report(f"16 requests of {tokens // 16} tokens", by_turns(sides, rounds), 1)

    def decode(self, tokens: int, beams: int, rounds: int) -> Ratios:
        """The caches hold the keys and values of 64 real tokens, repeated."""
        source = self.stock(self.ids(64), logits_to_keep=1).cache
        room = tokens + STEPS * (rounds + 1)
        caches = {
            "kvattn": make_cache(self.ours, self.config),
            "DynamicCache": DynamicCache(config=self.stock.config),
            "StaticCache": StaticCache(config=self.stock.config, max_cache_len=room),
        }
        for cache in caches.values():
            for i, layer in enumerate(source.layers):
                keys, values = (
                    each.repeat(beams, 1, tokens // 64 + 1, 1)[:, :, :tokens]
                    for each in (layer.keys, layer.values)
                )
                cache.update(keys, values, i)
        return self.steps(caches, tokens, beams, rounds)

    def decode_latents(self, tokens: int, rounds: int) -> Ratios:
        caches = {
            "kvattn": make_cache(self.ours, self.config),
            "DynamicCache": DynamicCache(config=self.stock.config),
        }
        for cache in caches.values():
            sparse.fill(cache, self.stock, tokens)
        return self.steps(caches, tokens, 1, rounds)

    def steps(self, caches: Mapping[str, Any], tokens: int, beams: int, rounds: int) -> Ratios:
        ids = self.ids(beams).T
        parents = torch.LongTensor([0, *range(beams - 1)])  # the best beam has two children

        def turn(name: str) -> Turn:
            def steps() -> None:
                for _ in range(STEPS):
                    (self.ours if name == "kvattn" else self.stock)(ids, cache=caches[name])
                    if beams > 1:
                        caches[name].reorder_cache(parents)

            steps()
            return steps

        times = by_turns({name: turn(name) for name in caches}, rounds)
        return report(
            f"a step at {tokens} tokens, with {beams} beam{'s' * (beams > 1)}", times, STEPS
        )


def first_token(bench: Bench, rounds: int) -> Ratios:
    """Each round has a new question on a document that kvattn has seen once."""
    enable(bench.ours, bench.config)
    document = bench.ids(DOCUMENT)

    def ask(model: Any) -> None:  # noqa: ANN401
        ids = torch.cat([document, bench.ids(QUESTION)], 1)
        model.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=1)

    ask(bench.ours)
    sides = {"kvattn": lambda: ask(bench.ours), "DynamicCache": lambda: ask(bench.stock)}
    times = by_turns(sides, rounds)
    case = f"a second question on {DOCUMENT} tokens, of which {usage(bench.ours).reused} are reused"
    return report(case, times, 1)


def enabled_decoding(bench: Bench, rounds: int) -> Ratios:
    """Times `generate` from its first token to its last, with `enable` and with `make_cache`."""
    enable(bench.ours, bench.config)
    ids, tokens = bench.ids(64), 4 * STEPS
    times: dict[str, list[float]] = {"kvattn": [], "make_cache": []}
    stamps: list[float] = []

    def stamp(ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        stamps.append(time.perf_counter())
        return scores

    for _ in range(rounds):
        for name, found in times.items():
            bench.ours.generate(
                ids,
                attention_mask=torch.ones_like(ids),
                cache=make_cache(bench.ours, bench.config) if name == "make_cache" else None,
                logits_processor=[stamp],
                min_new_tokens=tokens + 1,
                max_new_tokens=tokens + 1,
            )
            found.append(stamps[-1] - stamps[-1 - tokens])
    return report("a step of an enabled model's generate", times, tokens)


def call_cost() -> Ratios:
    """The whole of the smallest call, which is more than Python adds to any call."""
    row = np.ones((1, 1, 16), np.float32)
    cache, out = kvattn.DenseCache(heads=1, key_dim=16, capacity=1), np.empty_like(row)
    cache.append(0, row, row)
    times = timeit.repeat(lambda: kvattn.attend(cache, 0, row, out=out), number=2000, repeat=51)
    print(f"attend on one token, with out=: {statistics.median(times) / 2000 * 1e6:.2f} us")
    return {}


def main() -> None:
    bf16_sets = ("avx512_bf16", "amx", "neon_bf16", "neon_mmla")
    has_bf16 = kvattn.isa() in bf16_sets or torch.cpu._is_avx512_bf16_supported()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--config", default="kv_cache_precision=u8")
    parser.add_argument(
        "--dtype",
        choices=["bfloat16", "float32"],
        default="bfloat16" if has_bf16 else "float32",
        help="the default is bfloat16 if the CPU has instructions for it",
    )
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--tokens", type=int, default=8000)
    names = ["call", "short", "long", "beams", "prompt", "question", "enabled", "packed", "batch"]
    names += ["latent", "latent-prompt", "sparse", "sparse-prompt"]  # on small random models
    parser.add_argument("--cases", nargs="+", choices=names)
    parser.add_argument("--accuracy", type=Path, metavar="TEXT", help="measure KL, and no times")
    parser.add_argument("--rounds", type=int, default=15, help="at most so many in each case")
    parser.add_argument("--json", type=Path, metavar="FILE", help="gets every round's ratios")
    arguments = parser.parse_args()
    if (most := arguments.rounds) < 1:
        parser.error(f"--rounds is {most}; it must be 1 or more")

    torch.set_num_threads(arguments.threads)
    if arguments.accuracy:
        accuracy.report(arguments.model, arguments.config, arguments.accuracy.read_text("utf-8"))
        return
    torch.manual_seed(0)
    dtype, tokens = getattr(torch, arguments.dtype), arguments.tokens

    @functools.cache
    def bench(shape: str | None = None) -> Bench:
        def load(attention: str | None) -> object:
            if shape is not None:
                return sparse.random_model(shape == "V3.2", dtype, attention)
            return AutoModelForCausalLM.from_pretrained(
                arguments.model, dtype=dtype, attn_implementation=attention
            )

        name = arguments.model if shape is None else f"A small random DeepSeek {shape}"
        print(f"{name} in {arguments.dtype}, {arguments.config}, {kvattn.isa()}")
        return Bench(load, arguments.config)

    cases: dict[str, Callable[[], Ratios]] = {
        "call": call_cost,
        "short": lambda: bench().decode(64, beams=1, rounds=min(15, most)),
        "long": lambda: bench().decode(tokens, beams=1, rounds=min(9, most)),
        "beams": lambda: bench().decode(tokens, beams=4, rounds=min(5, most)),
        "prompt": lambda: bench().prompt(tokens, rounds=min(3, most)),
        "question": lambda: first_token(bench(), rounds=min(5, most)),
        "enabled": lambda: enabled_decoding(bench(), rounds=min(15, most)),
        "packed": lambda: bench().packed(tokens // 2, rounds=min(3, most)),
        "batch": lambda: bench().batch(tokens, rounds=min(3, most)),
        "latent": lambda: bench("V3").decode_latents(tokens, rounds=min(5, most)),
        "latent-prompt": lambda: bench("V3").prompt(tokens // 2, rounds=min(3, most)),
        "sparse": lambda: bench("V3.2").decode_latents(tokens, rounds=min(5, most)),
        "sparse-prompt": lambda: bench("V3.2").prompt(tokens // 2, rounds=min(3, most)),
    }
    with torch.no_grad():
        found = {case: cases[case]() for case in arguments.cases or cases}
    if arguments.json:
        versions = {name: version(name) for name in ("torch", "transformers")}
        result = {"dtype": arguments.dtype, "versions": versions, "cases": found}
        arguments.json.write_text(json.dumps(result))


if __name__ == "__main__":
    main()
