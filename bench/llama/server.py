"""Times llama-server on the real SmolLM2-135M. Start scripts/bench-llama.sh server.

A stock server and one with kvattn each read the prompts once. They then take turns, in which each
chat gets 64 more tokens. The table has the medians of their speeds and of their ratios, in tokens a
second for all chats together. The first run compiles the server, which takes ten minutes or more.
"""

import argparse
import os
import statistics
import subprocess
import sysconfig
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from pathlib import Path

from answers import TEXT
from convert_llama import convert_llama
from servers import ask, free_port, serving

PROGRAMS = Path(sysconfig.get_path("platlib"))
PROMPTS = {1: 4096, 4: 1792}  # the tokens in each, by the number of chats
NEW_TOKENS = 64  # in each answer


def program(name: str) -> list[object]:
    return ["env", f"LD_LIBRARY_PATH={PROGRAMS / 'lib'}", PROGRAMS / "bin" / name]


def seconds(port: int, prompts: list[list[int]], tokens: int) -> float:
    """All chats at once. Their answers join their prompts, which only the first call may read."""

    def complete(prompt: list[int]) -> None:
        body = {"prompt": prompt, "n_predict": tokens, "temperature": 0, "ignore_eos": True}
        answer = ask(port, "completion", body | {"return_tokens": True})
        if tokens > 1 and answer["timings"]["prompt_n"] > 2:
            raise RuntimeError("the server has read a prompt again")
        prompt += answer["tokens"]

    start = time.perf_counter()
    with ThreadPoolExecutor(len(prompts)) as pool:
        list(pool.map(complete, prompts))
    return time.perf_counter() - start


def compare(command: list[object], launcher: Path, chats: int, rounds: int, logs: Path) -> str:
    """Stock's tokens a second and kvattn's: in one reading of the prompts, and in the answers."""
    with ExitStack() as servers:
        ports = [free_port(), free_port()]
        for port, before in zip(ports, [[], [launcher]], strict=True):
            whole = [*before, *command, "--host", "127.0.0.1", "--port", port]
            servers.enter_context(serving(whole, logs / str(port), partial(ask, port, "health")))
        text = ask(ports[0], "tokenize", {"content": TEXT.read_text()})["tokens"]
        size = PROMPTS[chats]
        prompts = {port: [text[i * size :][:size] for i in range(chats)] for port in ports}
        reading = [chats * size / seconds(port, prompts[port], 1) for port in ports]
        writing = [
            [chats * NEW_TOKENS / seconds(port, prompts[port], NEW_TOKENS) for port in ports]
            for _ in range(rounds)
        ]
    stock, ours = map(statistics.median, zip(*writing, strict=True))
    gain = statistics.median(ours / stock for stock, ours in writing)
    return (
        f"{reading[0]:.0f} | {reading[1]:.0f} ({reading[1] / reading[0]:.2f}x) | "
        f"{stock:.1f} | {ours:.1f} ({gain:.2f}x)"
    )


def main() -> None:
    parser = argparse.ArgumentParser(prog="scripts/bench-llama.sh server", description=__doc__)
    parser.add_argument("--caches", nargs="+", default=["f16", "q8_0"], metavar="TYPE")
    parser.add_argument("--chats", type=int, nargs="+", choices=PROMPTS, default=list(PROMPTS))
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=3)
    for path in ("--launcher", "--checkpoint"):
        parser.add_argument(path, type=Path, required=True, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    os.environ.setdefault("KVATTN_GGML_LOG", "quiet")

    print("| Cache | Chats | Prompts, stock | With kvattn | Answers, stock | With kvattn |")
    print("|---|--:|--:|--:|--:|--:|")
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        convert_llama(arguments.checkpoint, folder / "f32.gguf")
        quantize = [*program("llama-quantize"), folder / "f32.gguf", folder / "model.gguf", "q8_0"]
        subprocess.run(list(map(str, quantize)), check=True, capture_output=True)
        for cache in arguments.caches:
            command = [*program("llama-server"), "-m", folder / "model.gguf"]
            command += ["-t", arguments.threads, "-ctk", cache, "-ctv", cache]
            command += ["--no-cache-idle-slots"]  # so that the chats stay in their cells
            for chats in arguments.chats:
                row = compare(command, arguments.launcher, chats, arguments.rounds, folder)
                print(f"| {cache} | {chats} | {row} |", flush=True)


if __name__ == "__main__":
    main()
