"""What a run finds. `Results` is also the shape of the JSON file. Times are in seconds."""

from dataclasses import dataclass, field
from statistics import median

from configs import Config


@dataclass(frozen=True)
class Timing:
    config: Config
    error: float
    times: list[float]  # of one attention: each round's median, or a screening's best
    waiting: list[float]  # each round's `Turn.waiting`

    @property
    def disturbed(self) -> bool:
        return median(self.waiting) > 0.25

    @property
    def time(self) -> float:
        return median(self.times)


@dataclass(frozen=True)
class Pair:
    """A peer, and kvattn doing the same work in the same rounds."""

    peer: Timing
    ours: Timing
    ratios: list[float]  # the peer's time over kvattn's, in each round

    @property
    def ratio(self) -> float:
        return median(self.ratios)


@dataclass(frozen=True)
class Contest:
    workload: str
    bits: int
    pairs: list[Pair]  # each peer's best, the strongest first
    finalists: list[Timing]


@dataclass
class Results:
    cpu: str
    threads: int
    rounds: int
    versions: dict[str, str] = field(default_factory=dict)
    contests: list[Contest] = field(default_factory=list)
    accuracy_seeds: int = 0
    accuracy: dict[str, float] = field(default_factory=dict)  # by kvattn's cache type
    excluded: list[str] = field(default_factory=list)
    disturbed: list[str] = field(default_factory=list)  # contests that had to wait for a core
    screenings: dict[str, list[Timing]] = field(default_factory=dict)  # by workload
