"""Runs the programs that .ci/llama.sh and .ci/programs.sh install."""

import json
import os
import socket
import subprocess
import time
import urllib.request
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

ROOT = Path(__file__).parents[3]
BUILD = ROOT / "build"
PROGRAMS = BUILD / "programs"
PRELOAD = Path(os.environ.get("KVATTN_LAUNCHER", ROOT / "scripts/ggml.sh"))
LIBRARIES = PRELOAD.parent if "KVATTN_LAUNCHER" in os.environ else BUILD / "preload"
LIBRARY = LIBRARIES / "libkvattn-ggml.so"
DROP_IN = LIBRARIES / "libggml-cpu-kvattn.so"
TAKEN = "kvattn: took over flash attention"

# About 7,000 tokens of English that no change to the project alters.
TEXT = Path("/usr/share/common-licenses/GPL-3")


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


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as free:
        return int(free.getsockname()[1])


def ask(port: int, path: str, body: object = None) -> Any:  # noqa: ANN401
    """Asks a server on loopback, in JSON."""
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    data = None if body is None else json.dumps(body).encode()
    return json.load(opener.open(f"http://127.0.0.1:{port}/{path}", data, timeout=300))


@contextmanager
def serving(
    command: list[object], log: Path, probe: Callable[[], object]
) -> Iterator[subprocess.Popen[bytes]]:
    """Starts a server, waits until `probe` raises no OSError, and stops it afterwards."""
    with log.open("w") as file:
        process = subprocess.Popen(list(map(str, command)), stdout=file, stderr=file)
    try:
        deadline = time.monotonic() + 120
        while True:
            assert process.poll() is None and time.monotonic() < deadline, log.read_text()
            try:
                probe()
                break
            except OSError:
                time.sleep(0.2)
        yield process
    finally:
        process.terminate()
        process.wait(60)
