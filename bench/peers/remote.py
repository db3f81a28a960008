"""Runs a side in a process that is stopped between its turns, so its idle threads cannot spin."""

import json
import os
import signal
import subprocess
import sys
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any, NamedTuple

from configs import OURS, Config
from inputs import Problem
from side import INSTALLED

# By cache width, the relative L2 error above which an output is wrong, and not merely rounded.
# The peers' allow for sums that are kept in f16, and for one scale over all tokens.
OUR_LIMITS = {16: 0.005, 8: 0.02, 4: 0.2}
PEER_LIMITS = {32: 0.001, 16: 0.05, 8: 0.05, 4: 0.4}


class SideError(Exception):
    """A side refused its configuration, crashed, or gave a wrong output."""


class Check(NamedTuple):
    version: str
    error: float  # relative L2, against float64 on the inputs before any rounding
    norm: float  # of the right output


class Turn(NamedTuple):
    times: list[float]  # of one attention, in each step
    waiting: float  # the threads' time without a core, over the turn's length


class Worker:
    def __init__(self, library: str, threads: int) -> None:
        self.python = str(INSTALLED / "torch/bin/python") if library == "torch" else sys.executable
        self.threads = threads
        self.process: subprocess.Popen[str] | None = None

    def load(self, problem: Problem, config: Config) -> Check:
        """Replaces the side, and checks the new one's output."""
        check = Check(**self._ask(**asdict(problem), config=asdict(config), threads=self.threads))
        limits = OUR_LIMITS if config.library == OURS else PEER_LIMITS
        if not check.error <= limits[config.bits]:
            raise SideError(f"WRONG OUTPUT, with a relative error of {check.error:.2g}")
        return check

    def measure(self, seconds: float) -> Turn:
        return Turn(**self._ask(seconds=seconds))

    def close(self) -> None:
        if self.process:
            self.process.kill()
            self.process.communicate()
        self.process = None

    def _start(self) -> subprocess.Popen[str]:
        environment = os.environ | {
            "GLIBC_TUNABLES": "glibc.malloc.hugetlb=1",
            "OMP_NUM_THREADS": str(self.threads),
            "OPENBLAS_NUM_THREADS": "1",
            "PYTHONPYCACHEPREFIX": str(INSTALLED / "pycache"),  # or each start compiles its imports
            "ORT_DISABLE_TELEMETRY": "1",
        }
        command = [self.python, str(Path(__file__).with_name("worker.py"))]
        pipe = subprocess.PIPE
        return subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True, env=environment)

    def _ask(self, **request: object) -> dict[str, Any]:
        process = self.process = self.process or self._start()
        assert process.stdin and process.stdout
        process.send_signal(signal.SIGCONT)
        with suppress(BrokenPipeError):  # its end is noticed below
            print(json.dumps(request), file=process.stdin, flush=True)
        line = process.stdout.readline()
        if not line:
            self.close()
            raise SideError(f"its process ended with status {process.returncode}")
        process.send_signal(signal.SIGSTOP)
        reply: dict[str, Any] = json.loads(line)
        if "failure" in reply:
            raise SideError(reply["failure"])
        return reply
