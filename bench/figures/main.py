"""Measures the manual's speed figures on this CPU, and writes them into its pages."""

import argparse
import json
import os
import platform
import re
import subprocess
import sys
import time
from pathlib import Path

import suite_tables
from blocks import check_alike, write_pages
from chart import draw
from pages import Json, PageError
from parts import ROOT, ROUNDS, Part
from peer_tables import strongest

RESULTS = ROOT / "build" / "figures"


def log(message: str) -> None:
    print(f"kvattn: {message}", file=sys.stderr, flush=True)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="scripts/figures.sh", description=__doc__)
    add = parser.add_argument
    add("parts", nargs="*", metavar="PART", help=f"of: {' '.join(ROUNDS)} (default: all)")
    add(
        "--ggml",
        action="append",
        default=[],
        metavar="NAME[@VERSION]=FOLDER",
        help="one more peer, as in scripts/peers.sh; may be repeated",
    )
    add("--cpu", help="the CPU's name in the pages (default: what the system says)")
    add("--threads", type=int, default=2, help="default: 2")
    add("--rounds", type=int, help="in place of each part's own number; 2 or more")
    only = parser.add_mutually_exclusive_group().add_argument
    only("--build", action="store_true", help="only install and compile what the parts need")
    only("--write", action="store_true", help="only write the pages, from the last results")
    arguments = parser.parse_args()
    for name in arguments.parts:
        if name not in ROUNDS:
            parser.error(f"there is no part '{name}'; choose from {', '.join(ROUNDS)}")
    for name, least in [("threads", 1), ("rounds", 2)]:
        if (value := getattr(arguments, name)) is not None and value < least:
            parser.error(f"--{name} is {value}; it must be {least} or more")
    return arguments


def cpu_name() -> str:
    """With its family and model, as a virtual machine often has no exact name."""
    fields = dict(re.findall(r"^(.*?)\s*: (.*)", Path("/proc/cpuinfo").read_text(), re.MULTILINE))
    if "cpu family" not in fields:
        return platform.machine()
    return f"{fields['model name']}, family {fields['cpu family']}, model {fields['model']}"


def describe_machine(threads: int) -> Json:
    compiler = os.environ.get("CXX", "g++")
    release = subprocess.check_output([compiler, "-dumpversion"], text=True).strip()
    return {
        "cpu": cpu_name(),
        "threads": threads,
        "compiler": f"{Path(compiler).name} {release}",
        "kvattn": re.findall(r"kvattn VERSION (\S+)", (ROOT / "CMakeLists.txt").read_text())[0],
    }


def measure(part: Part) -> bool:
    """Keeps the part's results, or says why it has none."""
    start, kept = time.monotonic(), RESULTS / f"{part.name}.json"
    try:
        result = json.loads(part.run().read_text())
    except subprocess.CalledProcessError as error:
        log(f"'{part.name}' failed with status {error.returncode}")
        return False
    for name in suite_tables.PARTS.get(part.name, []):
        if name not in suite_tables.by_name(result):
            log(f"'{part.name}' failed: this build has no benchmark {name}")
            return False
    kept.write_text(json.dumps(result | {"machine": describe_machine(part.threads)}))
    log(f"'{part.name}' took {time.monotonic() - start:.0f} s")
    return True


def write(cpu: str | None) -> None:
    """A page never mixes machines, so nothing is written until every part has results."""
    files = {name: RESULTS / f"{name}.json" for name in ROUNDS}
    if missing := [name for name, file in files.items() if not file.exists()]:
        return log(f"the pages are unchanged, as these parts have no results: {' '.join(missing)}")
    results = {name: json.loads(file.read_text()) for name, file in files.items()}
    check_alike(results)
    for name, result in results.items():
        for contest in result.get("disturbed", []):
            log(f"run '{name}' again: threads had to wait for a core on {contest}")
        result["machine"]["cpu"] = cpu or result["machine"]["cpu"]
    write_pages(results, ROOT)
    title = "{cpu}, {threads} threads".format(**results["times"]["machine"])
    draw(strongest(results), title, ROOT / "docs" / "peers.svg")
    log(f"the pages are written, from the results in {RESULTS}")


def main() -> None:
    arguments = parse_arguments()
    parts = [
        Part(name, arguments.threads, arguments.rounds or rounds, arguments.ggml, RESULTS / name)
        for name, rounds in ROUNDS.items()
        if not arguments.write and name in (arguments.parts or ROUNDS)
    ]
    try:
        if arguments.build:
            for part in parts:
                part.build()
            return
        if failed := [part.name for part in parts if not measure(part)]:
            sys.exit(f"kvattn: the pages are unchanged, as these parts failed: {' '.join(failed)}")
        write(arguments.cpu)
    except (PageError, subprocess.CalledProcessError) as error:
        sys.exit(f"kvattn: {error}")


if __name__ == "__main__":
    main()
