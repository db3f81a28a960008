"""Masks, as rules that need no [query][key] array wherever that is possible."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from inspect import getclosurevars
from types import FunctionType
from typing import Any

import torch
from transformers import masking_utils as stock

from ._followed import is_constant
from ._lazy import LazyTensor
from ._packing import Packing
from ._padding import Flags
from ._tracing import is_traced
from ._visibility import Visibility


class Mask(LazyTensor):
    """A mask that a model sees as eager attention's. Our attention reads its `rules` instead."""

    arguments: dict[str, Any]  # for stock's mask functions
    rules: Visibility | None
    shown: Flags | None  # [batch][key], and false for padding
    bools: torch.Tensor | None = None
    whole: "tuple[Mask, int, int, int] | None" = None  # of a slice: its source, axis, first and end

    @classmethod
    def of(cls, arguments: dict[str, Any], dtype: torch.dtype) -> "Mask":
        keys, first = arguments["kv_length"], arguments["kv_offset"]
        mask = cls.blank((arguments["batch_size"], 1, arguments["q_length"], keys), dtype)
        mask.arguments, mask.shown = arguments, None
        padding = stock.prepare_padding_mask(arguments["attention_mask"], keys, first)
        if padding is not None and not (shown := padding[:, first : first + keys].bool()).all():
            mask.shown = shown.numpy()
        mask.rules = _rules_of(arguments["mask_function"], arguments["local_size"])
        if mask.rules is not None:
            mask.rules.position = arguments["q_offset"] - first
            if mask.shown is not None:
                mask.rules = mask.rules.with_padding(mask.shown)
        return mask

    @property
    def is_array(self) -> bool:
        """Whether the model has used it as an array, and so may have changed it."""
        return self.result is not None or (self.whole is not None and self.whole[0].is_array)

    def compute(self) -> torch.Tensor:
        if self.whole is not None:  # a slice shares its source's memory
            source, axis, first, end = self.whole
            return source.computed().narrow(axis, first, end - first)
        return additive(self.as_bools(), self.dtype).contiguous()

    def in_a_trace(self) -> torch.Tensor:
        """For a static cache, `generate` makes its masks before it calls a compiled pass."""
        if self.is_array:
            return self.computed()
        if isinstance(self.arguments["mask_function"], Packing):
            return self  # continuous batching breaks the graph at its cache anyway
        return stock.eager_mask(**self.arguments, dtype=self.dtype)

    def sliced(self, axis: int, first: int, end: int) -> "Mask | None":
        arguments = dict(self.arguments)
        if axis >= 2:
            name = "q" if axis == 2 else "kv"
            arguments[f"{name}_offset"] += first
            arguments[f"{name}_length"] = end - first
        elif end - first != self.shape[axis]:
            return None
        mask = Mask.of(arguments, self.dtype)
        mask.whole = self, axis, first, end
        return mask

    def with_chunks_from(self, firsts: torch.Tensor) -> "Mask":
        """If it has chunks, they count from each [row][token]'s first token, and not the row's."""
        both = _enclosed(_without_empty_blocks(self.arguments["mask_function"]), stock.and_masks())
        chunks = both and _enclosed(both["mask_functions"][0], stock.chunked_overlay(1, firsts))
        if not chunks:
            return self
        size, padding = chunks["chunk_size"], chunks["left_padding"]
        positions = torch.arange(firsts.shape[1]) - torch.maximum(firsts, padding[:, None])
        function = stock.chunked_causal_mask_function(size, torch.zeros_like(padding))
        function = stock.remap_positions_for_packed_sequence(function, positions)
        return Mask.of(self.arguments | {"mask_function": function}, self.dtype)

    def followed_by(self, more: torch.Tensor, axis: int) -> "LongerMask | None":
        rows, _, queries, keys = self.shape
        if self.is_array or axis not in (3, -1) or not is_constant(more, self.dtype):
            return None
        if more.dim() != 4 or more.shape[:3] != (rows, 1, queries):
            return None
        longer = LongerMask.blank((rows, 1, queries, keys + more.shape[3]), self.dtype)
        # Copies, as the model may yet change either part.
        longer.first, longer.more = Mask.blank(self.shape, self.dtype), more.clone()
        vars(longer.first).update(vars(self), whole=None)
        return longer

    def as_bools(self) -> torch.Tensor:
        if self.bools is None:
            self.bools = stock.sdpa_mask(**self.arguments, allow_is_causal_skip=False)
        assert self.bools is not None
        return self.bools


class LongerMask(LazyTensor):
    """A mask, and then an array for some more keys."""

    first: Mask
    more: torch.Tensor

    def compute(self) -> torch.Tensor:
        return torch.cat([self.first.computed(), self.more], 3)


def additive(mask: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """A mask as eager attention takes it."""
    if mask.dtype != torch.bool:
        return mask
    return torch.where(
        mask, torch.zeros((), dtype=dtype, device=mask.device), torch.finfo(dtype).min
    )


def restricted(mask: torch.Tensor | None, shown: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """An additive mask that also hides what is not `shown`. A mask of floats keeps its own type."""
    if mask is None:
        return additive(shown, dtype)
    mask = additive(mask, dtype)
    return torch.where(shown, mask, torch.finfo(mask.dtype).min)


def _is_same(ours: object, theirs: object) -> bool:
    """Whether two mask functions have the same code, closed over the same values."""
    if isinstance(ours, tuple) and isinstance(theirs, tuple):
        return len(ours) == len(theirs) and all(map(_is_same, ours, theirs))
    if isinstance(ours, FunctionType) and isinstance(theirs, FunctionType):
        closed = (tuple(cell.cell_contents for cell in f.__closure__ or ()) for f in (ours, theirs))
        return ours.__code__ is theirs.__code__ and _is_same(*closed)
    return isinstance(theirs, int) and ours == theirs


def _without_empty_blocks(function: Callable[..., Any]) -> Callable[..., Any]:
    """Multimodal models add a rule for the tokens of each image, even to a text that has none."""
    either = _enclosed(function, stock.or_masks())
    parts: tuple[Callable[..., Any], ...] = either["mask_functions"] if either else ()
    blocks = len(parts) == 2 and _enclosed(parts[1], stock.blockwise_overlay(torch.empty(0)))
    return parts[0] if blocks and (blocks["block_sequence_ids"] < 0).all() else function


def _rules_of(function: Callable[..., Any], size: int | None) -> Visibility | None:
    """A stock mask function as kvattn's options, or None if they cannot express it."""
    function = _without_empty_blocks(function)
    if function is stock.causal_mask_function:
        return Visibility(causal=True)
    if function is stock.bidirectional_mask_function:
        return Visibility()
    if size is None or size < 1:
        return None
    if _is_same(stock.sliding_window_causal_mask_function(size), function):
        return Visibility(causal=True, window=size)
    if _is_same(stock.sliding_window_bidirectional_mask_function(size), function):
        return Visibility(window=size + 1, lookahead=size)
    return None


def _enclosed(function: object, like: Callable[..., Any]) -> Mapping[str, Any] | None:
    """The values that a function has closed over, if it has the code of another."""
    if isinstance(function, FunctionType) and function.__code__ is like.__code__:
        return getclosurevars(function).nonlocals
    return None


def _as_packing(function: Callable[..., Any], size: int | None) -> Packing | None:
    """Stock's mask function for packed `position_ids`, if it has rules within each sequence."""
    both, empty = _enclosed(function, stock.and_masks()), torch.empty(0)
    if both is None or len(parts := both["mask_functions"]) != 2:
        return None
    remapping = stock.remap_positions_for_packed_sequence(function, empty)
    within = _enclosed(_without_empty_blocks(parts[0]), remapping)
    apart = _enclosed(parts[1], stock.packed_sequence_mask_function(empty))
    if not (within and apart) or (rules := _rules_of(within["mask_function"], size)) is None:
        return None
    return Packing.of_numbers(apart["packed_sequence_mask"], rules)


def make_mask(
    batch_size: int,
    q_length: int,
    kv_length: int,
    q_offset: int | torch.Tensor = 0,
    kv_offset: int = 0,
    mask_function: Callable[..., Any] = stock.causal_mask_function,
    attention_mask: torch.Tensor | None = None,
    *,
    dtype: torch.dtype = torch.float32,
    device: torch.device | str = "cpu",
    local_size: int | None = None,
    allow_is_causal_skip: bool = False,  # kept out of `others`: a causal mask is never None
    allow_is_bidirectional_skip: bool = False,
    **others: object,
) -> torch.Tensor | None:
    """The function that transformers calls for each kind of mask, once in a forward pass."""
    arguments: dict[str, Any] = others | {
        "batch_size": batch_size,
        "q_length": q_length,
        "kv_length": kv_length,
        "q_offset": q_offset,
        "kv_offset": kv_offset,
        "mask_function": mask_function,
        "attention_mask": attention_mask,
        "device": device,
        "local_size": local_size,
    }
    # As for eager attention, a mask that hides nothing may be None.
    may_skip = allow_is_bidirectional_skip and mask_function is stock.bidirectional_mask_function
    # Rules would be constants in a trace, which must serve other lengths and other padding too.
    if torch.device(device).type != "cpu" or is_traced():
        if may_skip and attention_mask is None:
            return None
        return stock.eager_mask(**arguments, dtype=dtype)
    return _lazy_mask(arguments, dtype, may_skip)  # type: ignore[no-any-return]


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _lazy_mask(arguments: dict[str, Any], dtype: torch.dtype, may_skip: bool) -> Mask | None:
    arguments |= {name: int(arguments[name]) for name in ("q_offset", "kv_offset")}
    if packing := _as_packing(arguments["mask_function"], arguments["local_size"]):
        arguments["mask_function"] = packing
    mask = Mask.of(arguments, dtype)
    return None if may_skip and mask.shown is None else mask


def visibility_of(
    mask: torch.Tensor | None,
    queries: int,
    keys: int,
    cache_window: int | None = None,
    skips_padding: bool = False,
) -> Visibility | None:
    """What the mask's rules say, or None if it is only an array.

    No mask hides nothing, as in eager attention, whatever a module's `is_causal` says. The last
    two arguments describe the cache that has the keys.
    """
    if mask is None:
        return Visibility()
    if not isinstance(mask, Mask) or mask.is_array:
        return None
    rules = mask.rules
    if (
        rules is None
        or mask.shape[2:] != (queries, keys)
        # A cache applies its own window to any rules.
        or (cache_window is not None and (rules.window is None or rules.window > cache_window))
        or (skips_padding and mask.shown is not None and rules.lookahead is not None)
    ):
        return Visibility(bias=mask.as_bools(), shown=mask.shown if mask.shape[3] == keys else None)
    # A window counts the padding between tokens, which the cache does not have.
    if skips_padding and rules.bias is not None and (rules.window or keys) < keys:
        return replace(rules, bias=mask.as_bools())
    return rules
