"""Times kvattn against other CPU attention kernels, each in its best configuration."""

import argparse
import json
import platform
import re
import signal
import sys
from dataclasses import asdict
from functools import partial
from pathlib import Path

from compare import compare, log, measure_accuracy
from configs import OURS, PACKAGES, Peer, ggml
from ggml_folders import FolderError, GgmlFolder, build_side, parse_folder
from report import markdown
from results import Results
from side import INSTALLED
from workloads import WORKLOADS

WIDTHS = [16, 8, 4, 32]


def ggml_folder(text: str) -> GgmlFolder:
    try:
        return parse_folder(text)
    except FolderError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="scripts/peers.sh", description=__doc__)
    add = parser.add_argument
    add("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS), help="default: all")
    add(
        "--ggml",
        type=ggml_folder,
        action="append",
        default=[],
        metavar="NAME[@VERSION]=FOLDER",
        help="one more peer: a ggml that is built or installed in that folder; may be repeated",
    )
    add("--peers", nargs="+", help=f"of ggml, {', '.join(PACKAGES)} and each NAME (default: all)")
    add("--bits", nargs="+", type=int, choices=WIDTHS, default=[16, 8, 4], help="default: 16 8 4")
    add("--threads", type=int, default=2, help="of every side (default: 2)")
    add("--rounds", type=int, default=7, help="turns of each side (default: 7); 0 times nothing")
    add("--finalists", type=int, help="time only so many at each width, and not every peer's best")
    add("--seeds", type=int, default=8, help="for kvattn's error on llama3-8b (default: 8), or 0")
    add("--output", type=Path, default=INSTALLED / "results", help="default: build/peers/results")
    arguments = parser.parse_args()
    for name, least in [("threads", 1), ("rounds", 0), ("seeds", 0), ("finalists", 1)]:
        if (value := getattr(arguments, name)) is not None and value < least:
            parser.error(f"--{name} is {value}; it must be {least} or more")
    names = [folder.name for folder in arguments.ggml] + list(PACKAGES)
    for name in names:
        if [OURS, *names].count(name) > 1:
            parser.error(f"--ggml: the name '{name}' is taken")
    arguments.peers = arguments.peers or names
    for name in arguments.peers:
        if name not in names:
            parser.error(f"--peers: there is no '{name}'; choose from {', '.join(names)}")
    return arguments


def prepare_peers(names: list[str], folders: list[GgmlFolder]) -> dict[str, Peer]:
    peers = dict(PACKAGES)
    for folder in folders:
        if folder.name in names:
            try:
                build_side(folder, INSTALLED)
            except FolderError as error:
                sys.exit(f"kvattn: {error}")
            peers[folder.name] = partial(ggml, folder)
    return {name: peers[name] for name in names}


def cpu_name() -> str:
    found = re.search(r"^model name\s*: (.*)", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
    return found[1] if found else platform.machine()


def save(results: Results, folder: Path) -> None:
    (folder / "peers.json").write_text(json.dumps(asdict(results), indent=1) + "\n")
    (folder / "peers.md").write_text(markdown(results), encoding="utf-8")


def main() -> None:
    arguments = parse_arguments()
    # A stopped worker cannot notice that this process has gone, so always unwind and end it.
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, lambda received, _: sys.exit(128 + received))
    arguments.output.mkdir(parents=True, exist_ok=True)

    results = Results(cpu_name(), arguments.threads, arguments.rounds)
    peers = prepare_peers(arguments.peers, arguments.ggml)
    widths = [bits for bits in WIDTHS if bits in arguments.bits]
    for name, workload in WORKLOADS.items():
        if name in arguments.workloads and arguments.rounds > 0:
            compare(results, workload, peers, widths, arguments.finalists)
            save(results, arguments.output)
    if "llama3-8b" in arguments.workloads and arguments.seeds > 0:
        measure_accuracy(results, arguments.seeds)
    save(results, arguments.output)
    print(markdown(results))
    log(f"the results are in {arguments.output}")


if __name__ == "__main__":
    main()
