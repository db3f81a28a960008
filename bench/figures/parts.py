"""The parts of a run. Each is one run of another script, and leaves one file of JSON."""

import os
import subprocess
from dataclasses import dataclass
from pathlib import Path

import peer_tables
import program_tables
import suite_tables

ROOT = Path(__file__).resolve().parents[2]

# In the order of a run, with the rounds that each takes.
ROUNDS = {
    "whisper": 9,
    "plain": 31,
    "times": 11,
    "selection": 11,
    "choices": 11,
    "peak": 5,
    "model": 5,
    "decode": 5,
    "prompts": 3,
    "llama": 5,
    "transformers": 5,
}


@dataclass(frozen=True)
class Part:
    name: str
    threads: int
    rounds: int
    ggml: list[str]  # for scripts/peers.sh
    folder: Path  # for its own output

    def build(self) -> None:
        """Has its script install and compile what it needs, and time nothing."""
        if self.name in peer_tables.PARTS:
            idle = ["--rounds=0"]
        else:
            idle = ["--benchmark_list_tests" if self.name in suite_tables.PARTS else "--help"]
        subprocess.run([*self.command(), *idle], check=True, stdout=subprocess.DEVNULL)

    def run(self) -> Path:
        """Returns the file that its script wrote."""
        self.output().unlink(missing_ok=True)
        environment = os.environ | {"OMP_NUM_THREADS": str(self.threads)}
        subprocess.run(self.command(), check=True, env=environment)
        return self.output()

    def output(self) -> Path:
        return self.folder / ("peers.json" if self.name in peer_tables.PARTS else "output.json")

    def command(self) -> list[str]:
        self.folder.mkdir(parents=True, exist_ok=True)
        script, *arguments = self._arguments()
        return [str(ROOT / "scripts" / script), f"--rounds={self.rounds}", *arguments]

    def _arguments(self) -> list[str]:
        threads = f"--threads={self.threads}"
        if self.name in suite_tables.PARTS:
            chosen = f"--benchmark_filter=^({'|'.join(suite_tables.PARTS[self.name])})/"
            return ["bench.sh", chosen, f"--benchmark_out={self.output()}"]
        if self.name in peer_tables.PARTS:
            arguments = ["peers.sh", threads, "--seeds=0", f"--output={self.folder}"]
            arguments += [f"--ggml={folder}" for folder in self.ggml]
            arguments += [] if self.name == "whisper" else ["--finalists=3"]
            return [*arguments, "--workloads", *peer_tables.PARTS[self.name]]
        script, cases = {
            "llama": ("bench-llama.sh", program_tables.LLAMA_CASES),
            "transformers": ("bench-python.sh", program_tables.TRANSFORMERS_CASES),
        }[self.name]
        return [script, threads, f"--json={self.output()}", "--cases", *cases]
