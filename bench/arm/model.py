"""Has llvm-mca count the cycles of instructions, as if every load hit the first-level cache and
every branch were predicted."""

import re
import subprocess
from bisect import bisect
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from functools import cache
from itertools import accumulate, chain

from traces import Block, Trace

CPUS = ("neoverse-v1", "neoverse-v2")
# A piece has up to twice so many instructions. Each starts on an idle core, which adds about 3%.
PIECE_LENGTH = 1500
# The cycles of the pieces that were simulated so far, on each CPU.
COSTS: dict[str, dict[Block, float]] = {cpu: {} for cpu in CPUS}


def simulate(cpu: str, regions: Sequence[Iterable[str]], iterations: int = 1) -> list[float]:
    """The cycles of an iteration of each region."""
    text = "".join("\n".join(["# LLVM-MCA-BEGIN", *own, "# LLVM-MCA-END\n"]) for own in regions)
    command = ["llvm-mca", "-mtriple=aarch64", f"-mcpu={cpu}", f"-iterations={iterations}"]
    command += ["-all-views=false", "-summary-view"]
    report = subprocess.check_output(command, input=f"start:\n{text}", text=True)
    return [int(total) / iterations for total in re.findall(r"Total Cycles: +(\d+)", report)]


def loop_cycles(cpu: str, body: Iterable[str]) -> float:
    return simulate(cpu, [body], iterations=100)[0]


@cache
def peak(cpu: str, instruction: str) -> float:
    """How many run in a cycle. `{}` stands for the number of the register that it writes."""
    return round(24 / loop_cycles(cpu, [instruction.format(i) for i in range(24)]), 1)


def pieces(blocks: list[Block]) -> Iterator[list[Block]]:
    """Cuts at the rarest block in reach. That starts an outer loop, so most pieces are alike."""
    counts = Counter(map(id, blocks))
    ends = list(accumulate(map(len, blocks), initial=0))
    first = 0
    while first < len(blocks):
        least, most = (bisect(ends, ends[first] + n * PIECE_LENGTH) for n in (1, 2))
        end = len(blocks)
        if most < end:
            end = min(range(least, most + 1), key=lambda i: counts[id(blocks[i])])
        yield blocks[first:end]
        first = end


def samples(blocks: list[Block]) -> list[tuple[Block, float]]:
    """One piece of each kind, and how many such it stands for. Pieces are of a kind if each block
    has the same share of them, to the nearest tenth."""
    kinds = defaultdict(list)
    for piece in pieces(blocks):
        size = length(piece)
        shares = ((block, round(10 * n * len(block) / size)) for block, n in Counter(piece).items())
        kinds[frozenset(share for share in shares if share[1] > 0)].append(piece)
    middles = [(own[len(own) // 2], sum(map(length, own))) for own in kinds.values()]
    return [(tuple(chain(*piece)), size / length(piece)) for piece, size in middles]


def length(blocks: list[Block]) -> int:
    return sum(map(len, blocks))


def cycles(trace: Trace) -> list[dict[str, float]]:
    """For each CPU, those of each function."""
    chosen = {function: samples(blocks) for function, blocks in trace.items()}
    new = list({piece for own in chosen.values() for piece, _ in own} - COSTS[CPUS[0]].keys())
    for cpu in CPUS if new else []:
        COSTS[cpu].update(zip(new, simulate(cpu, new), strict=True))
    return [
        {name: sum(n * COSTS[cpu][piece] for piece, n in own) for name, own in chosen.items()}
        for cpu in CPUS
    ]


def mnemonics(blocks: Iterable[Block]) -> Counter[str]:
    counts: Counter[str] = Counter()
    for block, times in Counter(blocks).items():
        for instruction in block:
            counts[instruction.split()[0]] += times
    return counts
