"""Which blocks each page has, and the text that goes in them."""

import textwrap
from collections.abc import Callable, Mapping
from pathlib import Path

import peer_tables
import program_tables
import suite_tables
from pages import Json, PageError, fill

Results = Mapping[str, Json]  # by part


def paragraph(text: str) -> str:
    return textwrap.fill(text, 110, break_on_hyphens=False)


def listed(items: list[str]) -> str:
    return " and ".join(filter(None, [", ".join(items[:-1]), items[-1]]))


def machine(results: Results) -> str:
    found = results["times"]["machine"]
    versions = peer_tables.versions(results).items()
    python = results["transformers"]["versions"]
    return paragraph(
        f"The CPU is {found['cpu']}, with {found['threads']} threads. kvattn "
        f"{found['kvattn']} has its `{results['times']['context']['kernels']}` kernels, from "
        f"{found['compiler']} at `-O2 -march=native`. The other libraries are "
        f"{listed([f'{name} {version}'.strip() for name, version in versions])}. llama.cpp is that "
        f"of llama-cpp-python {results['llama']['version']}, and transformers "
        f"{python['transformers']} runs on torch {python['torch']}."
    )


def headline(results: Results) -> str:
    """For the README's first screen: under 100 words, and true whichever side is faster."""
    found = results["times"]["machine"]
    decoding = peer_tables.ratio_range(results, "decode", "whisper")
    return paragraph(
        f"On {found['threads']} threads ({found['cpu']}), one layer's attention is {decoding} as "
        f"fast as the fastest of {listed(list(peer_tables.versions(results)))} in decoding, and "
        f"{peer_tables.ratio_range(results, 'prompts')} on prompts. With kvattn and an 8-bit "
        f"cache, llama.cpp decodes {program_tables.llama_headline(results):.1f}x as fast at 32k "
        "tokens (on a two-layer stand-in for Llama 3 8B, with random weights), and transformers "
        f"decodes SmolLM2-135M {program_tables.transformers_headline(results):.1f}x as fast at "
        "8,000. Each is compared with its own fastest stock cache."
    )


PAGES: dict[str, dict[str, Callable[[Results], str]]] = {
    "README.md": {"headline": headline},
    "docs/long-context.md": {"times": suite_tables.long_context},
    "docs/performance.md": {
        "machine": machine,
        "peers": peer_tables.summary,
        "whisper": peer_tables.whisper,
        "errors": peer_tables.errors,
        "llama": program_tables.llama,
        "transformers": program_tables.transformers,
        "times": suite_tables.times,
        "plain": suite_tables.plain,
        "choices": suite_tables.choices,
        "selection": suite_tables.selection,
        "peak": suite_tables.peak,
        "model": suite_tables.model,
    },
}


def check_alike(results: Results) -> None:
    """The pages name one machine and one set of peers, so the parts must agree on those."""
    machines = {part: result["machine"] for part, result in results.items()}
    peers = {part: sorted(results[part]["versions"]) for part in peer_tables.PARTS}
    for found in (machines, peers):
        first, *others = found
        for part in others:
            if found[part] != found[first]:
                raise PageError(f"'{part}' had {found[part]}, but '{first}' had {found[first]}")


def write_pages(results: Results, root: Path) -> None:
    """Writes all of the pages, or none."""
    texts = {}
    for name, blocks in PAGES.items():
        made = {block: make(results) for block, make in blocks.items()}
        try:
            texts[name] = fill((root / name).read_text("utf-8"), made)
        except PageError as error:
            raise PageError(f"{name}: {error}") from None
    for name, text in texts.items():
        (root / name).write_text(text, "utf-8")
