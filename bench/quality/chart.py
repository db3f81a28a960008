"""Draws docs/formats.svg from the table of answers in docs/formats.md. It needs matplotlib."""

from pathlib import Path
from typing import NamedTuple

import matplotlib
from matplotlib.figure import Figure

DOCS = Path(__file__).parents[2] / "docs"
INK = "#7d8590"  # a middle tone, which shows on both light and dark pages
MOST_BITS = 10


class Point(NamedTuple):
    name: str
    bits: float
    divergence: float


def read_points() -> list[Point]:
    section = (DOCS / "formats.md").read_text(encoding="utf-8").split("\n## Answers")[1]
    table = section.split("\n|---")[1].split("\n\n")[0]
    points = []
    for line in table.splitlines()[1:]:
        cells = [cell.strip(" `") for cell in line.split("|")[1:-1]]
        keys, values, _, bits, *_, divergence, _ = cells
        name = keys if keys == values else f"{keys} / {values}"
        points.append(Point(name, float(bits), float(divergence.replace(",", ""))))
    return [point for point in points if point.bits <= MOST_BITS]


def place_label(point: Point, points: list[Point]) -> tuple[tuple[int, int], str]:
    """Its offset and alignment: to the right if there is room, else to the left, else below."""
    level = [one for one in points if 0.8 < one.divergence / point.divergence < 1.25]
    if not any(0 < one.bits - point.bits < 1 for one in level):
        return (6, 0), "left"
    if not any(0 < point.bits - one.bits < 1 for one in level):
        return (-6, 0), "right"
    return (-4, -11), "left"


def draw(points: list[Point]) -> None:
    inked = ["text.color", "axes.edgecolor", "axes.labelcolor", "xtick.color", "ytick.color"]
    matplotlib.rcParams.update(dict.fromkeys(inked, INK))
    matplotlib.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "kvattn"})
    figure = Figure(figsize=(8, 4.6), layout="constrained")
    axes = figure.subplots()
    for point in points:
        colour = "#3aa374" if "Compact" in point.name else "#3d8bd9"
        axes.scatter(point.bits, point.divergence, color=colour)
        offset, alignment = place_label(point, points)
        axes.annotate(
            point.name,
            (point.bits, point.divergence),
            offset,
            textcoords="offset points",
            ha=alignment,
            va="center",
            size=8,
        )
    axes.spines[["top", "right"]].set_visible(False)
    axes.set(xlabel="Total bits per value, at 2,048 tokens", xlim=(4, 11.6))
    axes.set(ylabel="KL from F32, in millionths", yscale="log")
    figure.savefig(DOCS / "formats.svg", transparent=True, metadata={"Creator": None, "Date": None})


if __name__ == "__main__":
    draw(read_points())
