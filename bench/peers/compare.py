"""Screens the configurations, then times the best of them by turns."""

import sys
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from math import hypot
from statistics import median

from configs import OURS, Config, Peer, candidates, kvattn
from inputs import Problem, make_problem
from remote import Check, SideError, Worker
from results import Contest, Pair, Results, Timing
from workloads import WORKLOADS, Workload

CLOSE = 1.25  # screening is too rough to rank two times within this ratio
NEAR = 1.6  # one peer may overtake another from this far behind, on the full workload
HOPELESS = 2.5  # a configuration this many times slower than the best is dropped


def turn_seconds(workload: Workload) -> float:
    """A chain's calls are short, and each is a mean already."""
    return 0.04 if workload.chain > 1 else 0.1


def log(message: str) -> None:
    print(f"kvattn: {message}", file=sys.stderr, flush=True)


@contextmanager
def excluding_failure(results: Results, workload: Workload, config: Config) -> Iterator[None]:
    """A peer's failure is reported and the run goes on. kvattn's ends it."""
    try:
        yield
    except SideError as error:
        message = f"{workload.name}, {config.library} {config}: {error}"
        if config.library == OURS:
            sys.exit(f"kvattn: {message}")
        log(f"EXCLUDED {message}")
        results.excluded.append(message)


def screen(results: Results, problem: Problem, library: str, configs: list[Config]) -> list[Timing]:
    timings = []
    with closing(Worker(library, results.threads)) as worker:
        for config in configs:
            with excluding_failure(results, problem.workload, config):
                check = worker.load(problem, config)
                results.versions[library] = check.version
                turn = worker.measure(turn_seconds(problem.workload))
                timings.append(Timing(config, check.error, [min(turn.times)], [turn.waiting]))
    return timings


def shortlist(timings: list[Timing]) -> list[Timing]:
    """Of one peer at one width: its best and a close second, with and without appending."""
    ranked = sorted(timings, key=lambda timing: timing.time)
    chosen = []
    for appends in (False, True):
        alike = [timing for timing in ranked if timing.config.appends == appends]
        for timing in alike[:2]:
            if timing.time <= min(CLOSE * alike[0].time, HOPELESS * ranked[0].time):
                chosen.append(timing)
    return chosen


def finalists(screened: dict[str, list[Timing]], bits: int, most: int | None) -> list[Config]:
    """Each peer's shortlist; or of all those, the `most` fastest that are near the best."""
    chosen = [
        timing
        for timings in screened.values()
        for timing in shortlist([t for t in timings if t.config.bits == bits])
    ]
    if most:
        ranked = sorted(chosen, key=lambda timing: timing.time)
        chosen = [timing for timing in ranked[:most] if timing.time <= NEAR * ranked[0].time]
    return [timing.config for timing in chosen]


def take_turns(results: Results, problem: Problem, configs: list[Config]) -> list[Timing]:
    with ExitStack() as stack:
        sides = []
        for config in configs:
            worker = stack.enter_context(closing(Worker(config.library, results.threads)))
            with excluding_failure(results, problem.workload, config):
                check = worker.load(problem, config)
                results.versions[config.library] = check.version
                sides.append((worker, Timing(config, check.error, [], [])))
        for index in range(results.rounds):
            for worker, timing in sides[:: -1 if index % 2 else 1]:
                if len(timing.times) == index:  # else it has failed
                    with excluding_failure(results, problem.workload, timing.config):
                        turn = worker.measure(turn_seconds(problem.workload))
                        timing.times.append(median(turn.times))
                        timing.waiting.append(turn.waiting)
    return [timing for _, timing in sides if len(timing.times) == results.rounds]


def best_pairs(timings: list[Timing]) -> list[Pair]:
    def against_ours(peer: Timing) -> Pair:
        ours = [t for t in timings if t.config.library == OURS]
        alike = [t for t in ours if t.config.appends == peer.config.appends]
        best = min(alike, key=lambda timing: timing.time)
        return Pair(peer, best, [a / b for a, b in zip(peer.times, best.times, strict=True)])

    pairs = [against_ours(timing) for timing in timings if timing.config.library != OURS]
    best: dict[str, Pair] = {}
    for pair in sorted(pairs, key=lambda pair: pair.ratio):
        best.setdefault(pair.peer.config.library, pair)
    return list(best.values())


def compare(
    results: Results,
    workload: Workload,
    peers: dict[str, Peer],
    widths: list[int],
    most: int | None,
) -> None:
    screened: dict[str, list[Timing]] = {}
    with make_problem(workload.for_screening()) as problem:
        for name, peer in peers.items():
            configs = [config for config in candidates(peer, workload) if config.bits in widths]
            log(f"{workload.name}: screening {len(configs)} configurations of {name}")
            screened[name] = screen(results, problem, name, configs)
    results.screenings[workload.name] = [t for timings in screened.values() for t in timings]

    with make_problem(workload) as problem:
        for bits in widths:
            theirs = finalists(screened, bits, most)
            if not theirs:
                continue
            ours = [
                config
                for config in kvattn(workload)
                if config.bits == min(bits, 16) and any(config.appends == c.appends for c in theirs)
            ]
            log(f"{workload.name}: timing {len(ours + theirs)} sides at {bits} bits")
            timings = take_turns(results, problem, ours + theirs)
            if pairs := best_pairs(timings):
                results.contests.append(Contest(workload.name, bits, pairs, timings))
            if any(timing.disturbed for timing in timings):
                results.disturbed.append(f"`{workload.name}` at {bits} bits")


def measure_accuracy(results: Results, seeds: int) -> None:
    """kvattn's error on llama3-8b, with the outputs of all seeds taken as one vector."""
    log(f"llama3-8b: measuring the error over {seeds} seeds")
    workload = replace(WORKLOADS["llama3-8b"], cold_bytes=0)
    checks: dict[Config, list[Check]] = {c: [] for c in kvattn(workload) if not c.appends}
    with closing(Worker(OURS, results.threads)) as worker:
        for seed in range(seeds):
            with make_problem(workload, seed) as problem:
                for config, found in checks.items():
                    with excluding_failure(results, workload, config):
                        found.append(worker.load(problem, config))
    results.accuracy_seeds = seeds
    for config, found in checks.items():
        results.versions[OURS] = found[0].version
        distance = hypot(*(check.error * check.norm for check in found))
        results.accuracy[config.cache] = distance / hypot(*(check.norm for check in found))
