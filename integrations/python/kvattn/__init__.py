"""KV caches and attention kernels for CPUs, on NumPy arrays and torch tensors.

Give each layer a DenseCache or a PagedCache, and take each step with `append_and_attend`. For
Hugging Face models, import `kvattn.transformers`.
"""

from ._arguments import PromptInfo, Request, Selection, View, Weights
from ._config import CacheConfig
from ._core import (
    DenseCache,
    PagedCache,
    __version__,
    append_and_attend,
    attend,
    can_copy_sequence,
    copy_sequence,
    get_num_threads,
    isa,
    load_prompt,
    merge,
    save_prompt,
    set_num_threads,
)
from ._errors import ArgumentError, CapacityError, Error, FileError

__all__ = [
    "ArgumentError",
    "CacheConfig",
    "CapacityError",
    "DenseCache",
    "Error",
    "FileError",
    "PagedCache",
    "PromptInfo",
    "Request",
    "Selection",
    "View",
    "Weights",
    "__version__",
    "append_and_attend",
    "attend",
    "can_copy_sequence",
    "copy_sequence",
    "get_num_threads",
    "isa",
    "load_prompt",
    "merge",
    "save_prompt",
    "set_num_threads",
]
