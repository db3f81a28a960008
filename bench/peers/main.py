"""Times kvattn against other CPU attention kernels, each in its best configuration."""

import argparse
import json
import platform
import re
import signal
import sys
from dataclasses import asdict
from pathlib import Path

from chart import draw
from compare import compare, log, measure_accuracy
from configs import PEERS
from report import markdown
from results import Results
from side import INSTALLED
from workloads import WORKLOADS

WIDTHS = [16, 8, 4, 32]


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="scripts/peers.sh", description=__doc__)
    add = parser.add_argument
    add("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS), help="default: all")
    add("--peers", nargs="+", choices=PEERS, default=list(PEERS), help="default: all")
    add("--bits", nargs="+", type=int, choices=WIDTHS, default=[16, 8, 4], help="default: 16 8 4")
    add("--threads", type=int, default=2, help="of every side (default: 2)")
    add("--rounds", type=int, default=7, help="turns of each side (default: 7); 0 times nothing")
    add("--seeds", type=int, default=8, help="for kvattn's error on llama3-8b (default: 8), or 0")
    add("--output", type=Path, default=INSTALLED / "results", help="default: build/peers/results")
    arguments = parser.parse_args()
    for name, least in [("threads", 1), ("rounds", 0), ("seeds", 0)]:
        if (value := getattr(arguments, name)) < least:
            parser.error(f"--{name} is {value}; it must be {least} or more")
    return arguments


def cpu_name() -> str:
    found = re.search(r"^model name\s*: (.*)", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
    return found[1] if found else platform.machine()


def save(results: Results, folder: Path) -> None:
    (folder / "peers.json").write_text(json.dumps(asdict(results), indent=1) + "\n")
    (folder / "peers.md").write_text(markdown(results), encoding="utf-8")
    if results.contests:
        draw(results, folder / "peers.svg")
    else:
        (folder / "peers.svg").unlink(missing_ok=True)


def main() -> None:
    arguments = parse_arguments()
    # A stopped worker cannot notice that this process has gone, so always unwind and end it.
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, lambda received, _: sys.exit(128 + received))
    arguments.output.mkdir(parents=True, exist_ok=True)

    results = Results(cpu_name(), arguments.threads, arguments.rounds)
    peers = list(dict.fromkeys(arguments.peers))
    widths = [bits for bits in WIDTHS if bits in arguments.bits]
    for name, workload in WORKLOADS.items():
        if name in arguments.workloads and arguments.rounds > 0:
            compare(results, workload, peers, widths)
            save(results, arguments.output)
    if "llama3-8b" in arguments.workloads and arguments.seeds > 0:
        measure_accuracy(results, arguments.seeds)
    save(results, arguments.output)
    print(markdown(results))
    log(f"the results are in {arguments.output}")


if __name__ == "__main__":
    main()
