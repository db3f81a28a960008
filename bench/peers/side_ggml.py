"""ggml, through side_ggml.cpp: that of llama-cpp-python, which was compiled for this CPU."""

import os

from native import prepare_native
from side import Job, Side


def prepare(job: Job) -> Side:
    return prepare_native(job, os.environ.get("KVATTN_GGML_RELEASE", "unknown"))
