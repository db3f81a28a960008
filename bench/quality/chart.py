"""Draws docs/formats.svg from the first table of docs/formats.md. It needs matplotlib."""

from pathlib import Path
from typing import NamedTuple

import matplotlib
from matplotlib.figure import Figure

DOCS = Path(__file__).parents[2] / "docs"
INK = "#7d8590"  # a middle tone, which shows on both light and dark pages
MOST_BITS = 9


class Point(NamedTuple):
    name: str
    bits: float
    divergence: float


def read_points() -> list[Point]:
    table = (DOCS / "formats.md").read_text(encoding="utf-8").split("\n|---")[1].split("\n\n")[0]
    points = []
    for line in table.splitlines()[1:]:
        keys, values, bits, *_, divergence, _ = (cell.strip(" `") for cell in line.split("|")[1:-1])
        name = keys if keys == values else f"{keys} / {values}"
        points.append(Point(name, float(bits), float(divergence.replace(",", ""))))
    return [point for point in points if point.bits <= MOST_BITS]


def draw(points: list[Point]) -> None:
    inked = ["text.color", "axes.edgecolor", "axes.labelcolor", "xtick.color", "ytick.color"]
    matplotlib.rcParams.update(dict.fromkeys(inked, INK))
    matplotlib.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "kvattn"})
    figure = Figure(figsize=(8, 4.6), layout="constrained")
    axes = figure.subplots()
    for point in points:
        colour = "#3aa374" if "Compact" in point.name else "#3d8bd9"
        axes.scatter(point.bits, point.divergence, color=colour)
        is_crowded = any(
            0 < other.bits - point.bits < 1 and 0.8 < other.divergence / point.divergence < 1.25
            for other in points
        )
        axes.annotate(
            point.name,
            (point.bits, point.divergence),
            (-6 if is_crowded else 6, 0),
            textcoords="offset points",
            ha="right" if is_crowded else "left",
            va="center",
            size=8,
        )
    axes.spines[["top", "right"]].set_visible(False)
    axes.set(xlabel="Bits per value, for codes and scales", xlim=(2.2, 10.8))
    axes.set(ylabel="KL from F32, in millionths", yscale="log")
    figure.savefig(DOCS / "formats.svg", transparent=True, metadata={"Creator": None, "Date": None})


if __name__ == "__main__":
    draw(read_points())
