"""Times llama.cpp end to end, with kvattn preloaded and without. Start scripts/bench-llama.sh."""

import argparse
import json
import os
import statistics
import sys
import time
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from importlib.metadata import version
from pathlib import Path

from models import LLAMA3_8B, NARROW, Shape, write_random_model
from side import Settings, Setup, Side, exact_logits, logit_error

TYPES = ("f16", "q8_0", "q4_0")
NARROW_TOKENS = 3072


@dataclass(frozen=True)
class Case:
    name: str
    shape: Shape
    tokens: int  # in the cache
    batch: int  # tokens in a step
    steps: int  # in a turn
    rounds: int
    types: Sequence[str] = TYPES
    openmp: bool = True


CASES = (
    Case("decode-128", LLAMA3_8B, 128, batch=1, steps=7, rounds=31),
    Case("decode-128-no-openmp", LLAMA3_8B, 128, batch=1, steps=7, rounds=31, openmp=False),
    Case("decode-8k", LLAMA3_8B, 8192, batch=1, steps=5, rounds=21),
    Case("decode-32k", LLAMA3_8B, 32768, batch=1, steps=3, rounds=15),
    Case("prompt-8k", LLAMA3_8B, 8192, batch=256, steps=1, rounds=3, types=["f16"]),
    Case("narrow-decode-3k", NARROW, NARROW_TOKENS, batch=1, steps=9, rounds=11),
    Case("narrow-prompt-3k", NARROW, NARROW_TOKENS, batch=256, steps=1, rounds=5),
)


def stock_settings(cache_type: str) -> list[Settings]:
    """Without flash attention, llama.cpp can quantize only the keys."""
    return [Settings(cache_type, cache_type), Settings(cache_type, "f16", flash=False)]


def time_by_turns(
    case: Case, setup: Setup, all_settings: list[Settings]
) -> dict[Settings, list[float]]:
    times: dict[Settings, list[float]] = {settings: [] for settings in all_settings}
    with ExitStack() as stack:
        sides = {settings: stack.enter_context(Side(setup, settings)) for settings in times}
        for side in sides.values():
            side.fill(case.tokens)
            side.seconds(case.batch, 1)
        for _ in range(case.rounds):
            for settings, side in sides.items():
                time.sleep(0.02)  # until the last side's threads have stopped spinning
                times[settings].append(side.seconds(case.batch, case.steps))
    return times


def report(case: Case, setup: Setup) -> list[dict[str, object]]:
    """Prints a row for each cache type, and returns the rows with every round's ratios."""
    ours = [Settings(name, name, preloaded=True) for name in case.types]
    stock = [settings for name in case.types for settings in stock_settings(name)]
    times = time_by_turns(case, setup, ours + stock)

    def rate(settings: Settings) -> float:
        return case.batch / statistics.median(times[settings])

    def ratios(one: Settings, other: Settings) -> list[float]:
        return [a / b for a, b in zip(times[other], times[one], strict=True)]

    def against(one: Settings, other: Settings) -> str:
        low, middle, high = statistics.quantiles(ratios(one, other), method="inclusive")
        return f"{middle:.2f} ({low:.2f}-{high:.2f}); {other} at {rate(other):.1f}"

    rows: list[dict[str, object]] = []
    for one in ours:
        alike = [other for other in stock if (other.keys, other.values) == (one.keys, one.values)]
        rivals = {"over_alike": max(alike, key=rate), "over_any": max(stock, key=rate)}
        cells = [against(one, rival) for rival in rivals.values()]
        print(f"| {case.name} | {one} | {rate(one):.1f} | {' | '.join(cells)} |", flush=True)
        found = {key: ratios(one, rival) for key, rival in rivals.items()}
        rows.append({"case": case.name, "cache": one.keys, **found})
    return rows


def report_errors(setup: Setup) -> None:
    print("\n| Cache | Error of the logits, stock | With kvattn |\n|---|--:|--:|")
    exact = exact_logits(setup, NARROW_TOKENS)
    for name in TYPES:
        stock, ours = (
            logit_error(setup, Settings(name, name, preloaded=preloaded), exact, NARROW_TOKENS)
            for preloaded in (False, True)
        )
        print(f"| {name} | {stock:.2e} | {ours:.2e} |", flush=True)


def main() -> None:
    names = [case.name for case in CASES] + ["errors"]
    parser = argparse.ArgumentParser(prog="scripts/bench-llama.sh", description=__doc__)
    parser.add_argument(
        "--cases",
        nargs="+",
        choices=names,
        default=names,
        metavar="CASE",
        help=f"of: {' '.join(names)}",
    )
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, help="at most so many in each case; 2 or more")
    parser.add_argument("--json", type=Path, metavar="FILE", help="gets every round's ratios")
    for path in ("--launcher", "--models", "--python-without-openmp"):
        parser.add_argument(path, type=Path, required=True, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.rounds is not None and arguments.rounds < 2:
        parser.error(f"--rounds is {arguments.rounds}; it must be 2 or more")
    os.environ.setdefault("KVATTN_GGML_LOG", "quiet")

    def setup_for(shape: Shape, tokens: int) -> Setup:
        model = write_random_model(shape, arguments.models)
        return Setup(arguments.launcher, model, tokens + 256, arguments.threads)

    print(
        "Tokens a second, and kvattn's speed over stock's: the median and quartiles of the rounds."
    )
    print("\n| Case | Cache | With kvattn | Over stock's best for that cache | For any cache |")
    print("|---|---|--:|---|---|")
    rows = []
    for case in CASES:
        if case.name in arguments.cases:
            setup = setup_for(case.shape, case.tokens)
            if not case.openmp:
                setup = replace(setup, python=arguments.python_without_openmp)
            rounds = min(case.rounds, arguments.rounds or sys.maxsize)
            rows += report(replace(case, rounds=rounds), setup)
    if arguments.json:
        arguments.json.write_text(
            json.dumps({"version": version("llama-cpp-python"), "rows": rows})
        )
    if "errors" in arguments.cases:
        report_errors(setup_for(NARROW, NARROW_TOKENS))


if __name__ == "__main__":
    main()
