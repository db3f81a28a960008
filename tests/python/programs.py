"""Programs that tests run in processes of their own."""

import os
import subprocess
import sys
from pathlib import Path

SETUP = """
import os, threading, numpy as np, kvattn
k = np.random.default_rng(0).standard_normal((4096, 4, 64), np.float32)
def work():
    return kvattn.attend(kvattn.View(k, k), 0, k[:4])
def threads():
    return len(os.listdir("/proc/self/task"))
"""


def run(program: str) -> None:
    done = subprocess.run(
        [sys.executable, "-c", program], capture_output=True, text=True, timeout=120
    )
    assert (done.returncode, done.stderr) == (0, "")


def build_library(path: Path, source: str, *flags: str) -> str:
    command = [os.environ.get("CXX", "g++"), "-shared", "-fPIC", "-xc++", "-", "-o", str(path)]
    subprocess.run([*command, *flags], input=source, text=True, check=True)
    return str(path)
