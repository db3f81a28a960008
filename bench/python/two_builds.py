"""Times attention in two builds of the package, such as a wheel and a native build.

Each build runs in a process of its own, on one thread of the same core, and they take turns. A
process keeps the memory that it was given, so several pairs of them are timed. The ratio is the
median of the turns' ratios. The status is 1 if the first build is over 5% slower in any case.
"""

import argparse
import itertools
import os
import statistics
import sys
import timeit
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import lru_cache, partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

PAIRS, TURNS, TURN_SECONDS, LIMIT = 5, 12, 0.02, 1.05


class Case(NamedTuple):
    precision: str
    query_heads: int
    heads: int
    dim: int
    tokens: int
    queries: int


CASES = [
    Case(precision, *shape)
    for shape in [
        (32, 8, 128, 1024, 1),
        (32, 8, 128, 16384, 1),
        (16, 16, 64, 4096, 1),
        (8, 2, 128, 2048, 256),
        (12, 12, 64, 512, 512),
    ]
    for precision in ("f16", "u8", "u4")
]


def load(folder: Path) -> str:
    """Makes that build this process's kvattn, and names its instruction set."""
    sys.path.insert(0, str(folder))
    import kvattn

    assert Path(kvattn.__file__).is_relative_to(folder), f"{folder} has no kvattn"
    kvattn.set_num_threads(1)
    return kvattn.isa()


@lru_cache(maxsize=1)
def prepare(case: Case) -> Callable[[], object]:
    import kvattn

    random = np.random.default_rng(0)
    keys, values = random.standard_normal((2, case.tokens, case.heads, case.dim), np.float32)
    queries = random.standard_normal((case.queries, case.query_heads, case.dim), np.float32)
    config = f"kv_cache_precision={case.precision}"
    cache = kvattn.DenseCache(config, heads=case.heads, key_dim=case.dim, capacity=case.tokens)
    cache.append(0, keys, values)
    out = np.empty_like(queries)
    return partial(kvattn.attend, cache, 0, queries, out=out, accept_coded_past=True)


def seconds_per_call(case: Case) -> float:
    call = prepare(case)
    warm_up = timeit.timeit(call, number=1)
    return min(timeit.repeat(call, number=1, repeat=max(1, round(TURN_SECONDS / warm_up))))


def time_pair(folders: list[Path], times: dict[tuple[Case, int], list[float]]) -> list[str]:
    """Adds to the times of each case and build, and returns the builds' instruction sets."""
    with ProcessPoolExecutor(1) as first, ProcessPoolExecutor(1) as second:
        builds = [first, second]
        isas = [builds[side].submit(load, folders[side]).result() for side in (0, 1)]
        for case, turn in itertools.product(CASES, range(TURNS)):
            for side in (turn % 2, 1 - turn % 2):
                times[case, side].append(builds[side].submit(seconds_per_call, case).result())
    return isas


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folders", nargs=2, type=Path, help="as filled by pip install --target")
    folders = [folder.resolve() for folder in parser.parse_args().folders]
    os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})
    times: dict[tuple[Case, int], list[float]] = defaultdict(list)
    for _ in range(PAIRS):
        isas = time_pair(folders, times)

    names = [f"{folder.name} ({isa}), ms" for folder, isa in zip(folders, isas, strict=True)]
    print(
        "| Precision | Query heads | KV heads | Dim | Tokens | Queries",
        *names,
        "Ratio |",
        sep=" | ",
    )
    print("|---" + "|--:" * 8 + "|")
    ratios = []
    for case in CASES:
        sides = times[case, 0], times[case, 1]
        ratios.append(float(np.median(np.divide(*sides))))
        medians = [f"{1000 * statistics.median(side):.3f}" for side in sides]
        print("|", " | ".join([*map(str, case), *medians, f"{ratios[-1]:.3f}"]), "|")
    mean = statistics.geometric_mean(ratios)
    print(f"\nThe ratios' geometric mean is {mean:.3f}, and the greatest is {max(ratios):.3f}.")
    sys.exit(max(ratios) > LIMIT)


if __name__ == "__main__":
    main()
