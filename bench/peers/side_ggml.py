"""ggml, through side_ggml.cpp, on the build that ggml itself scores highest for this CPU."""

import ctypes
from pathlib import Path

from native import prepare_native
from side import INSTALLED, Job, Side


def score(build: Path) -> int:
    return int(ctypes.CDLL(str(build)).ggml_backend_score())


def prepare(job: Job) -> Side:
    builds = INSTALLED.parent / "ggml/lib/ollama"
    # First, or a build would find llama.cpp's library of the same name in the folder above.
    ctypes.CDLL(str(builds / "libggml-base.so.0"), ctypes.RTLD_GLOBAL)
    best = max(builds.glob("libggml-cpu-*.so"), key=score)
    ctypes.CDLL(str(best), ctypes.RTLD_GLOBAL)
    package = next((INSTALLED.parent / "ggml/conda-meta").glob("ollama-*.json"))
    return prepare_native(
        job, f"of ollama {package.name.split('-')[1]}, {best.stem.split('-')[2]} build"
    )
