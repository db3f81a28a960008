"""Any ggml, through the side_ggml.cpp that was compiled against it."""

from ggml_folders import side_version
from native import prepare_native
from side import INSTALLED, Job, Side


def prepare(job: Job) -> Side:
    return prepare_native(job, side_version(job.config.library, INSTALLED))
