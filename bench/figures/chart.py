"""The ratios to the fastest peers, as an SVG chart."""

from pathlib import Path
from statistics import median

import matplotlib
from matplotlib.figure import Figure

from peer_tables import Best

# Middle tones on no background, which show on both light and dark pages.
INK = "#7d8590"
COLOURS = {16: "#3d8bd9", 8: "#d9822b", 4: "#3aa374"}
STYLE = {
    **dict.fromkeys(["text.color", "axes.edgecolor", "axes.labelcolor"], INK),
    **dict.fromkeys(["xtick.color", "ytick.color"], INK),
    **dict.fromkeys(["axes.spines.top", "axes.spines.right", "legend.frameon"], False),
    "font.sans-serif": ["DejaVu Sans"],
    "svg.fonttype": "none",  # text stays text, which is far smaller than outlines
    "svg.hashsalt": "kvattn",  # the same results give the same file
}


def draw(contests: list[Best], title: str, path: Path) -> None:
    matplotlib.rcParams.update(STYLE)
    names = list(dict.fromkeys(contest.workload for contest in contests))
    figure = Figure(figsize=(8, 1.6 + 0.24 * len(contests)), layout="constrained")
    axes = figure.subplots()
    rows: dict[str, list[float]] = {name: [] for name in names}
    legend = {}
    for index, contest in enumerate(contests):
        row = index + 0.7 * names.index(contest.workload)
        rows[contest.workload].append(row)
        ratios, ratio = contest.ratios, median(contest.ratios)
        legend[f"{contest.bits}-bit"] = axes.barh(row, ratio, color=COLOURS[contest.bits])
        axes.hlines(row, min(ratios), max(ratios), color=INK, linewidth=1)
        label = f"{ratio:.2f}× {contest.peer}"
        end = (max(1, *ratios), row)
        axes.annotate(label, end, xytext=(5, 0), textcoords="offset points", va="center", size=9)

    axes.axvline(1, color=INK, linewidth=1, linestyle="--")
    axes.set_yticks([sum(group) / len(group) for group in rows.values()], names)
    axes.invert_yaxis()
    axes.margins(x=0.25, y=0.02)
    axes.set_xlabel("The fastest peer's time over kvattn's: median and range")
    axes.set_title(title, size=10)
    figure.legend(legend.values(), legend, loc="outside lower center", ncols=len(legend))
    figure.savefig(path, transparent=True, metadata=dict.fromkeys(["Creator", "Date"]))
