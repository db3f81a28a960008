"""The tables that come from the JSON of scripts/peers.sh."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from statistics import median

from pages import Json, speedup, spread, table

PARTS = {
    "decode": ["falcon-40b", "llama3-8b", "llama2-7b", "mla"],
    "whisper": ["whisper-cross", "whisper-self"],
    "prompts": ["prefill", "chunk"],
}
WIDTHS = [16, 8, 4]
HEADER = [f"{bits}-bit" for bits in WIDTHS]
NAMES = {"torch": "PyTorch", "onnxruntime": "ONNX Runtime", "openvino": "OpenVINO"}


@dataclass(frozen=True)
class Best:
    """One peer in its best configuration, on one workload at one width."""

    workload: str
    bits: int
    peer: str
    ratios: list[float]
    error: str  # with the cache's type
    our_error: str


def error_of(timing: Json) -> str:
    return f"{timing['error']:.1e} in {timing['config']['cache']}"


def each_peer(results: Mapping[str, Json]) -> list[Best]:
    """Within a workload and width, the strongest comes first."""
    return [
        Best(
            contest["workload"],
            contest["bits"],
            NAMES.get(library := pair["peer"]["config"]["library"], library),
            pair["ratios"],
            error_of(pair["peer"]),
            error_of(pair["ours"]),
        )
        for part in PARTS
        for contest in results[part]["contests"]
        for pair in contest["pairs"]
    ]


def strongest(results: Mapping[str, Json]) -> list[Best]:
    found: dict[tuple[str, int], Best] = {}
    for best in each_peer(results):
        found.setdefault((best.workload, best.bits), best)
    return list(found.values())


def versions(results: Mapping[str, Json]) -> dict[str, str]:
    """Of each peer, by its name, without the instruction set or the build that follows."""
    return {
        NAMES.get(library, library): version.partition("(")[0].partition("+")[0].strip()
        for part in PARTS
        for library, version in results[part]["versions"].items()
        if library != "kvattn"
    }


def by_width(bests: Iterable[Best], cell: Callable[[Best], str]) -> list[str]:
    cells = {best.bits: cell(best) for best in bests}
    return [cells.get(bits, "") for bits in WIDTHS]


def ratio_range(results: Mapping[str, Json], *parts: str) -> str:
    """The least and the greatest median ratio to the strongest peer, on those parts' workloads."""
    workloads = [name for part in parts for name in PARTS[part]]
    ratios = [median(best.ratios) for best in strongest(results) if best.workload in workloads]
    return f"{min(ratios):.2f}x to {max(ratios):.2f}x"


def summary(results: Mapping[str, Json]) -> str:
    bests = strongest(results)

    def cells(workload: str) -> list[str]:
        own = (best for best in bests if best.workload == workload)
        return by_width(own, lambda best: f"{spread(best.ratios)} {best.peer}")

    workloads = dict.fromkeys(best.workload for best in bests)
    rows = [[f"`{name}`", *cells(name)] for name in workloads]
    return table(["Workload", *HEADER], rows, labels=4)


def whisper(results: Mapping[str, Json]) -> str:
    bests = each_peer(results)

    def cells(peer: str, workload: str) -> list[str]:
        own = (best for best in bests if (best.peer, best.workload) == (peer, workload))
        return by_width(own, lambda best: speedup(median(best.ratios)))

    header = [text for name in PARTS["whisper"] for text in [f"`{name}`, {HEADER[0]}", *HEADER[1:]]]
    rows = [
        [peer, *(cell for name in PARTS["whisper"] for cell in cells(peer, name))]
        for peer in versions(results)
    ]
    return table(["", *header], rows)


def errors(results: Mapping[str, Json]) -> str:
    bests = [best for best in strongest(results) if best.workload == "llama3-8b"]
    rows = [
        ["kvattn", *by_width(bests, lambda best: best.our_error)],
        ["The fastest other library", *by_width(bests, lambda best: best.error)],
    ]
    return table(["", *HEADER], rows)
