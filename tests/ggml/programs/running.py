"""Runs the programs that .ci/llama.sh and .ci/programs.sh install."""

import os
import subprocess
from pathlib import Path

ROOT = Path(__file__).parents[3]
BUILD = ROOT / "build"
PROGRAMS = BUILD / "programs"
PRELOAD = Path(os.environ.get("KVATTN_LAUNCHER", ROOT / "scripts/ggml.sh"))
LIBRARIES = PRELOAD.parent if "KVATTN_LAUNCHER" in os.environ else BUILD / "preload"
LIBRARY = LIBRARIES / "libkvattn-ggml.so"
DROP_IN = LIBRARIES / "libggml-cpu-kvattn.so"
TAKEN = "kvattn: took over flash attention"


def run(*command: object) -> subprocess.CompletedProcess[str]:
    done = subprocess.run(
        list(map(str, command)), stdin=subprocess.DEVNULL, capture_output=True, errors="replace"
    )
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-3000:]
    return done


def kvattn_lines(text: str) -> list[str]:
    """They may start in the middle of one of the program's own."""
    return ["kvattn: " + rest.split("\n")[0] for rest in text.split("kvattn: ")[1:]]


def assert_taken(stderr: str) -> None:
    (line,) = kvattn_lines(stderr)
    assert line.startswith(TAKEN)
