"""KV caches and attention kernels for CPUs, on NumPy arrays and torch tensors.

A ModelCache holds all layers of a model, and reuses prefixes by itself. Or give each layer a
DenseCache or a PagedCache, and take each step with `append_and_attend`. For Hugging Face models,
import `kvattn.transformers`.
"""

from ._arguments import PromptInfo, Request, Selection, TokenMark, View, Weights
from ._config import CacheConfig
from ._core import (
    DenseCache,
    LayerSpec,
    ModelCache,
    PagedCache,
    Step,
    StepIndex,
    __version__,
    append_and_attend,
    attend,
    can_copy_sequence,
    copy_sequence,
    get_num_threads,
    isa,
    layer_spec,
    load_prompt,
    merge,
    reader_spec,
    save_prompt,
    score_keys,
    select_keys,
    set_num_threads,
    state_spec,
)
from ._errors import ArgumentError, CapacityError, Error, FileError

__all__ = [
    "ArgumentError",
    "CacheConfig",
    "CapacityError",
    "DenseCache",
    "Error",
    "FileError",
    "LayerSpec",
    "ModelCache",
    "PagedCache",
    "PromptInfo",
    "Request",
    "Selection",
    "Step",
    "StepIndex",
    "TokenMark",
    "View",
    "Weights",
    "__version__",
    "append_and_attend",
    "attend",
    "can_copy_sequence",
    "copy_sequence",
    "get_num_threads",
    "isa",
    "layer_spec",
    "load_prompt",
    "merge",
    "reader_spec",
    "save_prompt",
    "score_keys",
    "select_keys",
    "set_num_threads",
    "state_spec",
]
