"""Times single attention nodes of llama.cpp's kinds. Start scripts/bench-llama.sh nodes.

Each ratio is the median of interleaved rounds. Decoding reads its cache from DRAM, and a prompt has
256 tokens. The case `search` looks among random nodes for any that kvattn slows.
"""

import argparse
import itertools
import json
import statistics
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import numpy as np

from attention_graph import Cells, Graph, Heads, Model, Nodes, causal
from random_nodes import draw_node
from sparse_graphs import chosen_attention, indexer

SHAPES = {"Llama 3 8B": Heads(32, 8, 128), "SmolLM2": Heads(9, 3, 64)}
OTHER_TYPES = ["q4_0", "q4_1", "q5_0", "q5_1", "iq4_nl", "f8_e4m3"]
COLD_NUMBERS = 1 << 27  # in all layers' caches, which then come from DRAM
PROMPT = 256
LEAST_ROUNDS, MOST_ROUNDS = 5, 101

Timer = Callable[[], float]
Row = dict[str, str | float]


def by_turns(timers: dict[str, Timer], seconds: float) -> dict[str, list[float]]:
    """Runs the timers in turn after a warm-up, until their times add up to `seconds`."""
    times: dict[str, list[float]] = {name: [] for name in timers}
    for timer in timers.values():
        timer()
    for done in range(MOST_ROUNDS):
        if done >= LEAST_ROUNDS and sum(map(sum, times.values())) >= seconds:
            break
        for name, timer in timers.items():
            times[name].append(timer())
    return times


def ratio(times: dict[str, list[float]], one: str, other: str) -> float:
    return statistics.median(a / b for a, b in zip(times[one], times[other], strict=True))


def against_first(timers: dict[str, Timer], **names: str | int) -> Row:
    """The first timer's milliseconds, and each other one's time over that."""
    times = by_turns(timers, 0.3)
    first, *others = timers
    row: Row = {**names, f"{first}, ms": 1e3 * statistics.median(times[first])}
    return row | {name: ratio(times, name, first) for name in others}


def against_stock(graph: Nodes, seconds: float) -> Row:
    """Both times, our speed over stock's, and the relative L2 difference of the outputs."""
    graph.seconds(stock=True)
    stock = np.nan_to_num(graph.output(), neginf=0)
    times = by_turns({"stock": partial(graph.seconds, True), "ours": graph.seconds}, seconds)
    error = np.linalg.norm(np.nan_to_num(graph.output(), neginf=0) - stock) / np.linalg.norm(stock)
    row: Row = {f"{name}, ms": 1e3 * statistics.median(x) for name, x in times.items()}
    return row | {"speed": ratio(times, "stock", "ours"), "difference": float(error)}


def cold_model(
    heads: Heads, cache: str, rows: int, queries: int, threads: int, used: int = 0
) -> Model:
    """A prompt takes too long for its reads to matter, so it gets few layers."""
    layers = -(-COLD_NUMBERS // (2 * (used or rows) * heads.kv * heads.dim))
    return Model(heads, (cache, cache), rows, min(layers, 30 if queries == 1 else 2), threads)


def chats(threads: int) -> Iterator[Row]:
    """Chats of 4k whose cells alternate: a token of each, or a prompt of one of them."""
    tokens = 4096
    for shape, heads in SHAPES.items():
        for cache_type, batch, total in itertools.product(("f16", "q8_0"), (1, PROMPT), (2, 4, 8)):
            active = total if batch == 1 else 1
            visible = causal([tokens] * active, batch)
            lists = np.arange(total * tokens, dtype=np.int32).reshape(tokens, total).T[:active]
            spread = np.zeros((active, batch, tokens, total), np.bool_)
            for chat in range(active):
                spread[chat, :, :, chat] = visible[chat, 0]
            layouts = {
                "apart": Cells(visible, tokens),
                "row lists": Cells(visible, total * tokens, lists.copy()),
                "mask alone": Cells(spread.reshape(1, 1, active * batch, -1), total * tokens),
            }
            with cold_model(heads, cache_type, total * tokens, batch, threads) as model:
                timers = {name: Graph(model, cells).seconds for name, cells in layouts.items()}
                yield against_first(
                    dict(timers), shape=shape, cache=cache_type, queries=batch, chats=total
                )


def types(threads: int) -> Iterator[Row]:
    """Decoding at 8k."""
    cells = Cells(causal([8192], 1), 8192)
    for shape, heads in SHAPES.items():
        with ExitStack() as stack:
            timers: dict[str, Timer] = {}
            for name in ["q8_0", *OTHER_TYPES]:
                model = stack.enter_context(cold_model(heads, name, cells.room, 1, threads))
                timers[name] = Graph(model, cells).seconds
            yield against_first(timers, shape=shape)


def exact(threads: int) -> Iterator[Row]:
    """q4_0 from 8k on, with the writes of each batch's own tokens."""
    start, room = 8192, 10240

    def steps(model: Model, queries: int, is_off: bool) -> Timer:
        def graph(first: int, end: int) -> Graph:
            cells = Cells(causal([end], end - first), room, written=np.arange(first, end))
            return Graph(model, cells, writes_elsewhere=is_off)

        for first, end in [(0, 16), (start - 128, start)]:
            graph(first, end).seconds()
        firsts = range(start, start + 2048, queries)[: MOST_ROUNDS + 1]
        graphs = itertools.cycle([graph(first, first + queries) for first in firsts])
        return lambda: next(graphs).seconds()

    for shape, heads in SHAPES.items():
        for queries in (1, PROMPT):
            with ExitStack() as stack:
                timers: dict[str, Timer] = {}
                for name, is_off in {"without exact tokens": True, "with": False}.items():
                    model = stack.enter_context(
                        cold_model(heads, "q4_0", room, queries, threads, start)
                    )
                    timers[name] = steps(model, queries, is_off)
                yield against_first(timers, shape=shape, queries=queries)


def far(threads: int) -> Iterator[Row]:
    """A chat's first prompt, whose rows lie at cell 0 or behind 64k cells."""
    room = 65536 + PROMPT
    visible = causal([PROMPT], PROMPT)
    rows = np.arange(room, dtype=np.int32)[None]
    for shape, heads in SHAPES.items():
        with Model(heads, ("f16", "f16"), room, 2, threads) as model:
            near, behind = (Cells(visible, room, x) for x in (rows[:, :PROMPT], rows[:, -PROMPT:]))
            timers: dict[str, Timer] = {"at cell 0": Graph(model, near).seconds}
            timers["behind"] = Graph(model, behind).seconds
            timers["stock, behind"] = partial(Graph(model, behind).seconds, stock=True)
            yield against_first(timers, shape=shape)


def sparse(caches: list[str], threads: int) -> Iterator[Row]:
    """The two nodes of a sparse model's layer, at 32k."""
    nodes = {f"indexer, {heads} heads": partial(indexer, heads) for heads in (32, 64)}
    nodes["attention"] = partial(chosen_attention, 64)
    for cache, name, queries in itertools.product(caches, nodes, (1, 64)):
        with nodes[name](cache, queries, threads) as graph:
            yield {"node": name, "cache": cache, "queries": queries, **against_stock(graph, 0.3)}


def search(seeds: range, threads: int) -> Iterator[Row]:
    """One random node for each seed, alone in its graph."""
    for seed in seeds:
        node = draw_node(seed)
        sequences, _, _, columns = node.cells.visible.shape
        with Model(node.heads, node.types, sequences * columns, 1, threads) as model:
            found = against_stock(Graph(model, node.cells), 0.03)
        yield {"seed": seed, "node": node.name, **found}


def print_table(rows: list[Row]) -> None:
    print("", *rows[0], "", sep=" | ")
    print(" |" + " --- |" * len(rows[0]))
    for row in rows:
        print("", *(f"{x:.3g}" if isinstance(x, float) else x for x in row.values()), "", sep=" | ")
    print(flush=True)


def print_search(rows: list[Row]) -> None:
    """A node with no difference from stock's output is one that kvattn left to ggml."""
    taken = sorted((row for row in rows if row["difference"]), key=lambda row: float(row["speed"]))
    speeds = [float(row["speed"]) for row in taken]
    print(
        f"kvattn took {len(taken)} of {len(rows)} random nodes. Its speed over stock's has a median"
        f" of {statistics.median(speeds):.2f}, and is under 0.9 for {sum(x < 0.9 for x in speeds)}."
        " These are the slowest.\n"
    )
    print_table(taken[:20])


def main() -> None:
    tables = {"chats": chats, "types": types, "exact": exact, "far": far}
    names = [*tables, "sparse", "search"]
    parser = argparse.ArgumentParser(prog="scripts/bench-llama.sh nodes", description=__doc__)
    parser.add_argument("--cases", nargs="+", choices=names, default=names)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument(
        "--seeds", type=int, nargs=2, default=[0, 500], metavar=("FIRST", "END"), help="to search"
    )
    parser.add_argument(
        "--caches", nargs="+", default=["f16"], metavar="TYPE", help="of the sparse nodes"
    )
    parser.add_argument("--json", type=Path, metavar="FILE", help="gets every row")
    arguments = parser.parse_args()

    results = {}
    for name in arguments.cases:
        if name == "search":
            results[name] = list(search(range(*arguments.seeds), arguments.threads))
            print_search(results[name])
        elif name == "sparse":
            results[name] = list(sparse(arguments.caches, arguments.threads))
            print(sparse.__doc__, "\n")
            print_table(results[name])
        else:
            results[name] = list(tables[name](arguments.threads))
            print(tables[name].__doc__, "The other columns are times over the first.\n")
            print_table(results[name])
    if arguments.json:
        arguments.json.write_text(json.dumps(results))


if __name__ == "__main__":
    main()
