"""What each side_*.py module is given, and what its `prepare` returns."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

from configs import Config
from inputs import Array, Inputs
from workloads import Workload

INSTALLED = Path(__file__).resolve().parents[2] / "build" / "peers"

Step = Callable[[], object]


@dataclass(frozen=True)
class Job:
    workload: Workload
    config: Config
    inputs: Inputs
    threads: int

    @property
    def layers(self) -> int:
        return self.workload.layers(self.config.bits)


@dataclass(frozen=True)
class Side:
    version: str
    output: Array  # in the queries' order
    steps: Iterator[Step]  # the calls to time, without end; getting the next one is not timed
    chain: int  # attentions in each step
