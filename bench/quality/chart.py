"""Draws docs/formats.svg and docs/sampling.svg from their pages' tables. It needs matplotlib."""

from pathlib import Path
from typing import NamedTuple

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure

DOCS = Path(__file__).parents[2] / "docs"
INK = "#7d8590"  # a middle tone, which shows on both light and dark pages
BLUE = "#3d8bd9"
GREEN = "#3aa374"
MOST_BITS = 10


class Point(NamedTuple):
    name: str
    bits: float
    divergence: float


def read_table(page: str, heading: str) -> list[list[str]]:
    """The cells of the first table under a heading, without its header."""
    section = (DOCS / page).read_text(encoding="utf-8").split(f"\n## {heading}")[1]
    lines = section.split("\n|--")[1].split("\n\n")[0].splitlines()[1:]
    return [[cell.strip(" `") for cell in line.split("|")[1:-1]] for line in lines]


def read_points() -> list[Point]:
    points = []
    for keys, values, _, bits, *_, divergence, _ in read_table("formats.md", "Answers"):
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


def draw_formats(axes: Axes) -> None:
    points = read_points()
    for point in points:
        axes.scatter(point.bits, point.divergence, color=GREEN if "Compact" in point.name else BLUE)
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
    axes.set(xlabel="Total bits per value, at 2,048 tokens", xlim=(4, 11.6))
    axes.set(ylabel="KL from F32, in millionths", yscale="log")


def draw_sampling(axes: Axes) -> None:
    rows = read_table("sampling.md", "Choosing a share")
    for name, colour, column, offset in [("F16", BLUE, 1, 8), ("U8<32>", GREEN, 3, -14)]:
        speeds = [float(row[column].rstrip("x")) for row in rows]
        divergences = [float(row[column + 1].replace(",", "")) for row in rows]
        axes.plot(divergences, speeds, marker="o", color=colour, label=name)
        for row, place in zip(rows, zip(divergences, speeds, strict=True), strict=True):
            axes.annotate(
                row[0], place, (0, offset), textcoords="offset points", ha="center", size=8
            )
    axes.legend(frameon=False, loc="lower right")
    axes.set(xlabel="KL from dense attention, in millionths", xscale="log")
    axes.set(ylabel="Attention's speed over dense", ylim=(1, None))
    axes.xaxis.set_major_formatter("{x:,.0f}")


def main() -> None:
    inked = ["text.color", "axes.edgecolor", "axes.labelcolor", "xtick.color", "ytick.color"]
    matplotlib.rcParams.update(dict.fromkeys(inked, INK))
    matplotlib.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "kvattn"})
    for name, draw in [("formats.svg", draw_formats), ("sampling.svg", draw_sampling)]:
        figure = Figure(figsize=(8, 4.6), layout="constrained")
        axes = figure.subplots()
        draw(axes)
        axes.spines[["top", "right"]].set_visible(False)
        figure.savefig(DOCS / name, transparent=True, metadata={"Creator": None, "Date": None})


if __name__ == "__main__":
    main()
