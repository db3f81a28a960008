"""One side of a comparison: llama.cpp in a process of its own, with kvattn or without."""

import json
import subprocess
import sys
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Self

import numpy as np
from numpy.typing import NDArray

CHECKED_STEPS = 32


@dataclass(frozen=True)
class Settings:
    keys: str  # a ggml type, such as q8_0
    values: str
    flash: bool = True
    preloaded: bool = False

    def __str__(self) -> str:
        types = self.keys if self.keys == self.values else f"{self.keys}/{self.values}"
        return types + ("" if self.flash else ", -fa off")


@dataclass(frozen=True)
class Setup:
    """What the sides of a comparison share."""

    launcher: Path  # kvattn-ggml
    model: Path
    room: int  # in tokens
    threads: int = 2
    python: Path = Path(sys.executable)  # whose llama-cpp-python runs


class Side:
    """Calls the methods of a `Context` in worker.py."""

    def __init__(self, setup: Setup, settings: Settings) -> None:
        worker = Path(__file__).with_name("worker.py")
        command = [setup.python, "-B", worker, setup.model, setup.room, setup.threads]
        command += [json.dumps(asdict(settings))]
        if settings.preloaded:
            command.insert(0, setup.launcher)
        self._process = subprocess.Popen(
            list(map(str, command)), stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
        )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._process.communicate()

    def fill(self, tokens: int) -> None:
        self._call("fill", tokens)

    def seconds(self, batch: int, steps: int) -> float:
        return self._call("seconds", batch, steps)[0]

    def logits(self, prompt: int, steps: int) -> NDArray[np.float64]:
        return np.array(self._call("logits", prompt, steps))

    def _call(self, method: str, *arguments: int) -> list[float]:
        assert self._process.stdin and self._process.stdout
        print(json.dumps([method, *arguments]), file=self._process.stdin, flush=True)
        answer = self._process.stdout.readline()
        if not answer:
            raise RuntimeError(f"llama.cpp ended with status {self._process.wait()}")
        numbers: list[float] = json.loads(answer)
        return numbers


def logit_error(setup: Setup, settings: Settings, exact: NDArray[np.float64], prompt: int) -> float:
    """The relative L2 distance from `exact_logits`."""
    with Side(setup, settings) as side:
        logits = side.logits(prompt, CHECKED_STEPS)
    return float(np.linalg.norm(logits - exact) / np.linalg.norm(exact))


def exact_logits(setup: Setup, prompt: int) -> NDArray[np.float64]:
    """Those of stock with an f32 cache, which its flash attention would cast to f16."""
    with Side(setup, Settings("f32", "f32", flash=False)) as side:
        return side.logits(prompt, CHECKED_STEPS)
