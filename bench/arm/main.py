"""Prints the kernels' modelled cycles on Neoverse V1 and V2. scripts/model-arm.sh runs it."""

import argparse
from collections import Counter
from collections.abc import Callable, Iterable
from functools import cache
from pathlib import Path

from model import CPUS, cycles, loop_cycles, mnemonics, peak
from traces import Call, trace

ISAS = ("neon_bf16", "neon_mmla")
DIM = 128
TILE = 64
# The multiply-adds of each instruction, and an example of it.
PRODUCTS = {
    "fmla": (4, "fmla v{}.4s, v30.4s, v31.4s"),
    "bfdot": (8, "bfdot v{}.4s, v30.8h, v31.8h"),
    "bfmmla": (16, "bfmmla v{}.4s, v30.8h, v31.8h"),
    "sdot": (16, "sdot v{}.4s, v30.16b, v31.16b"),
    "usmmla": (32, "usmmla v{}.4s, v30.16b, v31.16b"),
}
# The bytes of a number in each store, with its scales.
BYTES = {"f16": 2, "bf16": 2, "u8": 1.125, "u8-channel": 1.094, "u4": 0.625}


def prefill(stores: str, arithmetic: str) -> Call:
    """The job in the middle of the workload `prefill`: 288 rows, and 16 tiles."""
    return Call(stores, arithmetic, 4, 72, 1024)


@cache
def total(program: Path, call: Call) -> list[float]:
    """The cycles on each CPU."""
    return [sum(own.values()) for own in cycles(trace(program, call))]


def rate(cpu: str, product: str) -> float:
    return peak(cpu, PRODUCTS[product][1])


def pair(numbers: Iterable[float], style: str) -> str:
    return " / ".join(format(number, style) for number in numbers)


def print_row(*cells: object) -> None:
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def print_head(title: str, *cells: str) -> None:
    print(f"\n{title}, on V1 / V2\n")
    print_row(*cells)
    print("|---" * len(cells) + "|")


def print_loops(folder: Path) -> None:
    print_head("Share of the peak", "Kernel", "Instruction", "Inner loop", "Whole kernel")
    for stores, arithmetic, product in ("bf16", "fast", "bfmmla"), ("f16", "relaxed", "usmmla"):
        executed = trace(folder / "neon_mmla", prefill(stores, arithmetic))
        for function, blocks in executed.items():
            if not (count := mnemonics(blocks)[product]):
                continue
            runs = Counter(blocks)
            loop = max(runs, key=lambda block: runs[block] * mnemonics([block])[product])
            inner = [
                mnemonics([loop])[product] / rate(c, product) / loop_cycles(c, loop) for c in CPUS
            ]
            whole = [
                count / rate(c, product) / own[""]
                for c, own in zip(CPUS, cycles({"": blocks}), strict=True)
            ]
            name = function.split("(")[0].removeprefix("void ")
            print_row(name, product, pair(inner, ".0%"), pair(whole, ".0%"))


def print_ratios(title: str, cost: Callable[[str, str, str], list[float]]) -> None:
    print_head(f"{title}: cycles for each row and tile", "Stores", "Arithmetic", *ISAS, "Ratio")
    for kind in ("bf16", "fast"), ("f16", "relaxed"), ("u8", "fast"), ("u8", "relaxed"):
        both = [cost(isa, *kind) for isa in ISAS]
        ratios = pair((new / old for old, new in zip(*both, strict=True)), ".2f")
        print_row(*kind, *(pair(own, ".0f") for own in both), ratios)


def print_prefill(folder: Path) -> None:
    def cost(isa: str, stores: str, arithmetic: str) -> list[float]:
        return [x / 288 / 16 for x in total(folder / isa, prefill(stores, arithmetic))]

    print_ratios("prefill", cost)


def print_mla(folder: Path) -> None:
    def cost(isa: str, stores: str, arithmetic: str) -> list[float]:
        """Of one more tile, since the workload has too many to trace."""
        calls = (Call(f"latent-{stores}", arithmetic, 128, 1, n * TILE) for n in (5, 6))
        fewer, more = (total(folder / isa, call) for call in calls)
        return [(b - a) / 128 for a, b in zip(fewer, more, strict=True)]

    print_ratios("mla", cost)


def print_short(folder: Path) -> None:
    print_head("neon_mmla: relaxed over fast", "Stores", "Queries", "Tokens", "Ratio")
    for stores in "f16", "u8", "u4":
        for queries, tokens in (16, 16), (64, 64), (16, 320):
            fast, relaxed = (
                total(folder / "neon_mmla", Call(stores, arithmetic, 4, queries, tokens))
                for arithmetic in ("fast", "relaxed")
            )
            ratios = (new / old for old, new in zip(fast, relaxed, strict=True))
            print_row(stores, queries, tokens, pair(ratios, ".2f"))


def limit(cpu: str, isa: str, stores: str, heads: int) -> float:
    """The cycles of a tile's products alone, or of its loads alone if those are more."""
    on_unit = isa == "neon_mmla"
    words = ["usmmla" if on_unit else "sdot"] * 2  # an int16 factor is two bytes
    products = {
        "f16": ["fmla"] * 2,
        "bf16": ["bfmmla" if on_unit and heads > 1 else "bfdot"] * 2,
        "u4": ["sdot", *words],
    }.get(stores, words * 2)
    multiplying = sum(heads * TILE * DIM / PRODUCTS[p][0] / rate(cpu, p) for p in products)
    return max(multiplying, 2 * TILE * DIM * BYTES[stores] / 16 / peak(cpu, "ldr q{}, [x0]"))


def print_decode(folder: Path) -> None:
    columns = [name for isa in ISAS for name in (isa, "Over its limit")]
    print_head("Decoding 2,048 tokens: cycles for each tile", "Stores", "Query heads", *columns)
    for stores in BYTES:
        for heads in 1, 4, 16:
            cells = []
            for isa in ISAS:
                own = [
                    x * TILE / 2048
                    for x in total(folder / isa, Call(stores, "fast", heads, 1, 2048))
                ]
                over = (x / limit(c, isa, stores, heads) for c, x in zip(CPUS, own, strict=True))
                cells += [pair(own, ".0f"), pair(over, ".1f")]
            print_row(stores, heads, *cells)


def print_profile(program: Path, call: Call) -> None:
    executed = trace(program, call)
    costs = cycles(executed)
    print(program.name, *call.words(), pair((sum(own.values()) for own in costs), ".0f"))
    for function in sorted(executed, key=lambda name: -costs[0][name]):
        if costs[0][function] >= sum(costs[0].values()) / 40:
            counts = mnemonics(executed[function]).most_common(11)
            print(" ", pair((own[function] for own in costs), ".0f"), function[:100])
            print("     ", ", ".join(f"{count} {name}" for name, count in counts))


def main() -> None:
    tables = {
        "loops": print_loops,
        "prefill": print_prefill,
        "mla": print_mla,
        "short": print_short,
        "decode": print_decode,
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="has one_call.cpp built for each instruction set")
    parser.add_argument("--tables", nargs="+", choices=tables, default=list(tables))
    parser.add_argument(
        "--profile",
        nargs=6,
        action="append",
        metavar=("ISA", "STORES", "ARITHMETIC", "HEADS", "QUERIES", "TOKENS"),
        help="in place of the tables, list one call's cycles and instructions by function",
    )
    arguments = parser.parse_args()
    for isa, stores, arithmetic, *sizes in arguments.profile or []:
        print_profile(arguments.folder / isa, Call(stores, arithmetic, *map(int, sizes)))
    for name in [] if arguments.profile else arguments.tables:
        tables[name](arguments.folder)


if __name__ == "__main__":
    main()
