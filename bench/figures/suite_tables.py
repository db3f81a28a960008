"""The tables that come from the JSON of scripts/bench.sh, and the benchmarks for each."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from pages import Json, duration, speedup, table

FORMATS = {"f16": "`F16`", "u8:32": "`U8<32>`", "u4:32": "`U4<32>`"}
WORKLOADS = ["falcon-40b", "llama3-8b", "llama2-7b", "whisper-cross", "whisper-self"]
PLAIN_SHAPES = [(2, 6, 64), (1, 20, 64), (1, 8, 32), (3, 5, 96), (1, 4, 128)]
PLAIN_TOKENS = [21, 100, 400, 1500]
PLAIN_FORMATS = ["f16", "u8:32"]


@dataclass(frozen=True)
class Row:
    label: str
    benchmark: str  # its name, up to the format
    counter: str
    formats: tuple[str, ...] = tuple(FORMATS)  # one for each column, or "" for an empty cell


TWO = ("f16", "u8:32")
CHANNEL = ("", "u8:channel", "u4:channel")
CHOICES = [
    Row("By-channel keys", "by_channel/llama3-8b", "over_per_token", CHANNEL),
    Row("The same on `llama2-7b`", "by_channel/llama2-7b", "over_per_token", CHANNEL),
    Row("`Compact4`", "compact/llama3-8b", "over_u4", ("", "", "compact4")),
    Row("`Compact3`", "compact/llama3-8b", "over_u4", ("", "", "compact3")),
    Row("The order `0,1,2,3`", "order/llama3-8b/0,1,2,3", "over_tiled", (*TWO, "")),
    Row("The order `0,2,1,3`", "order/llama3-8b/0,2,1,3", "over_tiled", (*TWO, "")),
    Row("ggml's tensors", "ggml/llama3-8b", "in_place_over_tiled", ("f16", "s8:32", "s4:32")),
    Row("Shuffled pages of 64 tokens", "paged/llama3-8b", "over_dense"),
    Row("One binary for every CPU", "dispatch/llama3-8b", "dispatch_over_native"),
]
SELECTION = [
    Row(label, f"selection/{name}", "over_short_cache", TWO)
    for label, name in [
        ("Blocks of 16, on `llama3-8b` in `Tiled`", "llama3-8b/16"),
        ("Single keys, on `llama3-8b` in `Tiled`", "llama3-8b/1"),
        ("Single keys, on `mla` with 16 query heads", "mla16/1"),
    ]
]
PEAK = [
    Row(label, f"peak/{name}", "of_peak", ("f16", "bf16", "u8:32"))
    for label, name in [("`fast`", "prefill"), ("`relaxed`", "prefill/relaxed")]
]
MODEL_FORMATS = ("u8:32", "compact4")
MODEL = [
    (Row(label, f"model/{name}", counter, MODEL_FORMATS), style)
    for label, name, counter, style in [
        ("Least share of the system prompt that is reused", "reuse", "of_system_prompt", ".0%"),
        ("Most old tokens that a turn computes again", "reuse", "again_in_turn", ".0f"),
        ("The same if it drops the last answer", "reuse", "again_in_edited_turn", ".0f"),
        ("Peak resident memory, over the budget", "resident", "over_budget", ".3f"),
        ("`create`, in ms", "create", "create_ms", ".2f"),
        ("An idle fork, in ms", "create", "fork_ms", ".3f"),
        ("An idle fork, in KiB", "create", "fork_KiB", ".0f"),
        ("Bookkeeping over attention, 8 KV heads of 128", "step/full/8x128", "of_attention", ".1%"),
        ("The same in a new cache", "step/new/8x128", "of_attention", ".1%"),
        ("Bookkeeping over attention, 1 KV head of 64", "step/full/1x64", "of_attention", ".1%"),
        ("The same in a new cache", "step/new/1x64", "of_attention", ".1%"),
        ("A step over 30 `PagedCache`s', 8 heads", "step/full/8x128", "over_paged_caches", ".2f"),
    ]
]


def names(rows: Iterable[Row]) -> list[str]:
    return [f"{row.benchmark}/{format}" for row in rows for format in row.formats if format]


def plain_name(shape: tuple[int, ...], tokens: int, format: str) -> str:
    return f"plain/{'x'.join(map(str, shape))}/{tokens}/{format}"


PARTS = {
    "times": [f"workload/{name}/{format}" for name in WORKLOADS for format in FORMATS],
    "plain": [
        plain_name(shape, tokens, format)
        for shape in PLAIN_SHAPES
        for tokens in PLAIN_TOKENS
        for format in PLAIN_FORMATS
    ],
    "choices": names(CHOICES),
    "selection": names(SELECTION),
    "peak": names(PEAK),
    "model": sorted(set(names(row for row, _ in MODEL))),
}


def by_name(result: Json) -> dict[str, Json]:
    return {run["name"].partition("/iterations:")[0]: run for run in result["benchmarks"]}


def counter_table(result: Json, header: list[str], rows: list[Row], style: str = ".2f") -> str:
    runs = by_name(result)

    def cell(row: Row, format: str) -> str:
        return f"{runs[f'{row.benchmark}/{format}'][row.counter]:{style}}" if format else ""

    return table(header, ([row.label, *(cell(row, f) for f in row.formats)] for row in rows))


def choices(results: Mapping[str, Json]) -> str:
    return counter_table(results["choices"], ["With", *FORMATS.values()], CHOICES)


def selection(results: Mapping[str, Json]) -> str:
    return counter_table(results["selection"], ["", *(FORMATS[f] for f in TWO)], SELECTION)


def peak(results: Mapping[str, Json]) -> str:
    header = ["Arithmetic", "`F16`", "`BF16`", "`U8<32>`"]
    return counter_table(results["peak"], header, PEAK, ".0%")


def model(results: Mapping[str, Json]) -> str:
    runs = by_name(results["model"])
    rows = (
        [row.label, *(f"{runs[name][row.counter]:{style}}" for name in names([row]))]
        for row, style in MODEL
    )
    return table(["", "`U8<32>`", "`Compact4`"], rows)


def times(results: Mapping[str, Json]) -> str:
    runs = by_name(results["times"])
    rows = [
        [
            f"`{name}`" if format == "f16" else "",
            label,
            duration(run["append_us"]),
            duration(run["median_us"]),
            f"{run['of_read_limit']:.0%}",
            speedup(run["gemm_over_ours"]),
        ]
        for name in WORKLOADS
        for format, label in FORMATS.items()
        for run in [runs[f"workload/{name}/{format}"]]
    ]
    header = ["Workload", "Format", "Append", "Attention", "Of the read limit", "GEMM over kvattn"]
    return table(header, rows, labels=2)


def plain(results: Mapping[str, Json]) -> str:
    runs = by_name(results["plain"])

    def cell(shape: tuple[int, ...], tokens: int) -> str:
        ratios = (runs[plain_name(shape, tokens, f)]["over_plain"] for f in PLAIN_FORMATS)
        return ", ".join(f"{ratio:.2f}" for ratio in ratios)

    rows = [
        ["{} x {} of {}".format(*shape), *(cell(shape, tokens) for tokens in PLAIN_TOKENS)]
        for shape in PLAIN_SHAPES
    ]
    return table(["Sequences x heads", *(f"{tokens:,} tokens" for tokens in PLAIN_TOKENS)], rows)


def long_context(results: Mapping[str, Json]) -> str:
    """Llama 3 8B's 32 layers, scaled from one at 32k tokens."""
    runs = by_name(results["times"])
    bits = {"f16": 16, "u8:32": 9, "u4:32": 5}  # for each value, with the scales

    def cell(thousands: int, format: str) -> str:
        gibibytes = thousands * 1024 * 32 * 2 * 8 * 128 * bits[format] / 8 / 2**30
        microseconds = 32 * runs[f"workload/llama3-8b/{format}"]["median_us"] * thousands / 32
        return f"{round(gibibytes, 2):g} GiB, {microseconds / 1e3:,.0f} ms"

    rows = [[f"{count}k", *(cell(count, format) for format in FORMATS)] for count in (8, 32, 128)]
    return table(["Context", *FORMATS.values()], rows)
