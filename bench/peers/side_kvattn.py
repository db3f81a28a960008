"""kvattn, through side_kvattn.cpp."""

import os

from native import prepare_native
from side import Job, Side


def prepare(job: Job) -> Side:
    return prepare_native(job, os.environ.get("KVATTN_REVISION", "unknown"))
