"""The ratios to the fastest peers, as an SVG chart."""

from pathlib import Path

import matplotlib
from matplotlib.figure import Figure

from results import Results

# Middle tones on no background, which show on both light and dark pages.
INK = "#7d8590"
COLOURS = {16: "#3d8bd9", 8: "#d9822b", 4: "#3aa374", 32: "#a57fd0"}
STYLE = {
    **dict.fromkeys(["text.color", "axes.edgecolor", "axes.labelcolor"], INK),
    **dict.fromkeys(["xtick.color", "ytick.color"], INK),
    **dict.fromkeys(["axes.spines.top", "axes.spines.right", "legend.frameon"], False),
    "font.sans-serif": ["DejaVu Sans"],
    "svg.fonttype": "none",  # text stays text, which is far smaller than outlines
    "svg.hashsalt": "kvattn",  # the same results give the same file
}


def draw(results: Results, path: Path) -> None:
    matplotlib.rcParams.update(STYLE)
    names = list(dict.fromkeys(contest.workload for contest in results.contests))
    figure = Figure(figsize=(8, 1.6 + 0.24 * len(results.contests)), layout="constrained")
    axes = figure.subplots()
    rows: dict[str, list[float]] = {name: [] for name in names}
    legend = {}
    for index, contest in enumerate(results.contests):
        row = index + 0.7 * names.index(contest.workload)
        rows[contest.workload].append(row)
        best = contest.pairs[0]
        legend[f"{contest.bits}-bit"] = axes.barh(row, best.ratio, color=COLOURS[contest.bits])
        axes.hlines(row, min(best.ratios), max(best.ratios), color=INK, linewidth=1)
        label = f"{best.ratio:.2f}× {best.peer.config.library}"
        end = (max(1, *best.ratios), row)
        axes.annotate(label, end, xytext=(5, 0), textcoords="offset points", va="center", size=9)

    axes.axvline(1, color=INK, linewidth=1, linestyle="--")
    axes.set_yticks([sum(group) / len(group) for group in rows.values()], names)
    axes.invert_yaxis()
    axes.margins(x=0.25, y=0.02)
    axes.set_xlabel("The fastest peer's time over kvattn's: median and range")
    axes.set_title(f"{results.cpu}, {results.threads} threads", size=10)
    figure.legend(legend.values(), legend, loc="outside lower center", ncols=len(legend))
    figure.savefig(path, transparent=True, metadata=dict.fromkeys(["Creator", "Date"]))
