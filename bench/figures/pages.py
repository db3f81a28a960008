"""Markdown tables, and the marked blocks of a page that hold them."""

import re
from collections.abc import Iterable, Mapping, Sequence
from statistics import median
from typing import Any

Json = dict[str, Any]

BLOCK = re.compile(r"<!-- figures: (\S+) -->\n((?:(?!<!-- ).)*)<!-- end -->", re.DOTALL)


class PageError(Exception):
    """A page's markers do not match the blocks that were made for it."""


def table(header: Sequence[str], rows: Iterable[Sequence[str]], labels: int = 1) -> str:
    """The first `labels` columns are aligned left, and the others right."""
    rule = ["---"] * labels + ["--:"] * (len(header) - labels)
    return "\n".join(f"| {' | '.join(cells)} |" for cells in [header, rule, *rows])


def duration(microseconds: float) -> str:
    value, unit = (microseconds / 1e3, "ms") if microseconds >= 1e3 else (microseconds, "µs")
    return f"{value:,.{(value < 10) + (value < 100)}f} {unit}"


def speedup(ratio: float) -> str:
    """In bold where kvattn is the slower."""
    text = f"{ratio:.2f}"
    return f"**{text}**" if round(ratio, 2) < 1 else text


def spread(ratios: Sequence[float]) -> str:
    return f"{speedup(median(ratios))} ({min(ratios):.2f}–{max(ratios):.2f})"


def fill(page: str, blocks: Mapping[str, str]) -> str:
    """Replaces the text between each `<!-- figures: NAME -->` and its `<!-- end -->`."""
    marked = [match[1] for match in BLOCK.finditer(page)]
    if sorted(marked) != sorted(blocks):
        raise PageError(f"it marks the blocks {sorted(marked)}, and should mark {sorted(blocks)}")
    return BLOCK.sub(lambda m: f"<!-- figures: {m[1]} -->\n{blocks[m[1]]}\n<!-- end -->", page)
