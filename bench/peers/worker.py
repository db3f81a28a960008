"""A process that holds one side, and answers lines of JSON from `remote.Worker`."""

import gc
import importlib
import json
import os
import sys
import time
from pathlib import Path
from typing import Any

import numpy as np

from configs import OURS, PACKAGES, Config
from inputs import Inputs
from side import Job, Side
from workloads import Workload

LONG_STEP = 0.25  # seconds, beside which warming up does not matter


def load(request: dict[str, Any]) -> tuple[Side, dict[str, Any]]:
    config = Config(**request["config"])
    *inputs, expected = (np.load(file, mmap_mode="c") for file in request["files"])
    threads = 1 if config.one_thread else request["threads"]
    job = Job(Workload(**request["workload"]), config, Inputs(*inputs), threads)
    module = config.library if config.library in [OURS, *PACKAGES] else "ggml"
    side: Side = importlib.import_module(f"side_{module}").prepare(job)
    norm = float(np.linalg.norm(expected))
    distance = float(np.linalg.norm(side.output.reshape(expected.shape) - expected))
    return side, {"version": side.version, "error": distance / norm, "norm": norm}


def measure(side: Side, seconds: float) -> list[float]:
    """Seconds for one attention, in each step but the first, which wakes threads and caches."""
    times: list[float] = []
    total = 0.0
    while total < (seconds if len(times) > 1 else LONG_STEP):
        step = next(side.steps)
        start = time.perf_counter()
        step()
        times.append(time.perf_counter() - start)
        total += times[-1]
    return [step_time / side.chain for step_time in times[1:] or times]


def seconds_waited() -> float:
    """How long this process's threads have been ready to run, but without a core."""
    files = Path("/proc/self/task").glob("*/schedstat")
    return sum(int(file.read_text().split()[1]) for file in files) * 1e-9


def take_turn(side: Side, seconds: float) -> dict[str, Any]:
    start, waited = time.perf_counter(), seconds_waited()
    times = measure(side, seconds)
    return {"times": times, "waiting": (seconds_waited() - waited) / (time.perf_counter() - start)}


def main() -> None:
    replies = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # what a library prints must not be taken for a reply
    gc.disable()
    side = None
    for request in map(json.loads, sys.stdin):
        try:
            if "config" in request:
                side = None
                gc.collect()  # ends the last side's threads
                side, reply = load(request)
            else:
                assert side
                reply = take_turn(side, request["seconds"])
        except Exception as error:
            reply = {"failure": f"{type(error).__name__}: {' '.join(str(error).split())}"}
        print(json.dumps(reply), file=replies, flush=True)


if __name__ == "__main__":
    main()
