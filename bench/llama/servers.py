"""Starts servers on loopback, and asks them."""

import json
import socket
import subprocess
import time
import urllib.request
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any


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
            if process.poll() is not None or time.monotonic() > deadline:
                raise RuntimeError(f"the server did not start:\n{log.read_text()}")
            try:
                probe()
                break
            except OSError:
                time.sleep(0.2)
        yield process
    finally:
        process.terminate()
        process.wait(60)
