"""The results as Markdown."""

from results import Pair, Results

OUR_FORMATS = {"f16": "`F16`", "bf16": "`BF16`", "u8": "`U8<32>`", "u4": "`U4<32>`"}


def table(header: list[str], alignment: str, rows: list[list[str]]) -> str:
    """`alignment` has an l or an r for each column."""
    rule = ["--:" if side == "r" else "---" for side in alignment]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in [header, rule, *rows])


def duration(seconds: float) -> str:
    value, unit = (seconds * 1e3, "ms") if seconds >= 1e-3 else (seconds * 1e6, "µs")
    return f"{value:,.{(value < 10) + (value < 100)}f} {unit}"


def ratio(pair: Pair) -> str:
    return f"{pair.ratio:.2f} ({min(pair.ratios):.2f}–{max(pair.ratios):.2f})"


def summary(results: Results) -> str:
    cells = {
        (contest.workload, contest.bits): f"{ratio(best)} {best.peer.config.library}"
        for contest in results.contests
        for best in contest.pairs[:1]
    }
    widths = list(dict.fromkeys(bits for _, bits in cells))
    rows = [
        [f"`{name}`", *(cells.get((name, bits), "") for bits in widths)]
        for name in dict.fromkeys(name for name, _ in cells)
    ]
    return table(["Workload", *(f"{bits}-bit" for bits in widths)], "l" * (1 + len(widths)), rows)


def details(results: Results) -> str:
    header = ["Workload", "Bits", "Peer", "Configuration", "Time", "Error"]
    header += ["kvattn", "Time", "Error", "Ratio"]
    rows = [
        [
            f"`{contest.workload}`",
            str(contest.bits),
            pair.peer.config.library,
            str(pair.peer.config),
            duration(pair.peer.time),
            f"{pair.peer.error:.1e}",
            OUR_FORMATS[pair.ours.config.cache],
            duration(pair.ours.time),
            f"{pair.ours.error:.1e}",
            ratio(pair),
        ]
        for contest in results.contests
        for pair in contest.pairs
    ]
    return table(header, "lrllrrlrrr", rows)


def markdown(results: Results) -> str:
    parts = [
        "# kvattn against its peers",
        f"{results.cpu}, {results.threads} threads, {results.rounds} rounds.",
        "\n".join(f"- {library} {version}" for library, version in results.versions.items()),
    ]
    if busy := ", ".join(results.disturbed):
        parts.append(f"**Threads had to wait for a core, so do not trust: {busy}.**")
    if results.contests:
        parts += [
            "## The fastest peer's time over kvattn's",
            "Above 1, kvattn is faster. Each is the median of the rounds, with their range.",
            summary(results),
            "## Each peer's best",
            "Where a peer appends, so does kvattn. Its widest cache here is 16 bits.\n"
            "Errors are relative L2, against float64 on the inputs before any rounding.",
            details(results),
        ]
    if results.accuracy:
        rows = [[OUR_FORMATS[cache], f"{error:.2e}"] for cache, error in results.accuracy.items()]
        parts += [
            "## kvattn's total error",
            f"On `llama3-8b` with N(0, 1) inputs, pooled over {results.accuracy_seeds} seeds.",
            table(["Format", "Error"], "lr", rows),
        ]
    if results.excluded:
        parts += ["## Excluded", "\n".join(f"- {message}" for message in results.excluded)]
    return "\n\n".join(parts) + "\n"
