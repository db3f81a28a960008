"""The arguments of a forward pass, if its keys depend on nothing but its ids."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch.utils._pytree import tree_leaves
from transformers import PreTrainedModel

from ._lent import Ids
from ._store import Unshareable

Arguments = dict[str, Any]

KNOWN = {"input_ids", "attention_mask", "position_ids", "cache", "use_cache", "return_dict"}
KNOWN |= {"logits_to_keep"}
TOKEN_TYPES = ("token_type_ids", "mm_token_type_ids", "moe_mm_token_type_ids")


@dataclass(frozen=True)
class Pass:
    arguments: Arguments
    ids: Ids  # [batch][token]
    pads: list[int]  # at the left of each row
    zeros: tuple[str, ...]  # the token types that it has

    @classmethod
    def of(cls, arguments: Arguments, past: int) -> "Pass":
        """For one that follows so many positions. Raises Unshareable unless it is plain."""
        zeros = tuple(name for name in TOKEN_TYPES if arguments.get(name) is not None)
        for name, value in arguments.items():
            if name in zeros:
                is_plain = not value.any()
            else:
                is_plain = name in KNOWN or all(x is None or x is False for x in tree_leaves(value))
            if not is_plain:
                raise Unshareable(f"the model is given `{name}`")
        ids = arguments.get("input_ids")
        if not isinstance(ids, torch.Tensor) or ids.dim() != 2 or ids.is_floating_point():
            raise Unshareable("the model is not given a row of ids for each prompt")
        pads = _pads_of(arguments.get("attention_mask"), len(ids), past + ids.shape[1])
        right = np.arange(past, past + ids.shape[1]) - pads[:, None]
        if (given := arguments.get("position_ids")) is None:
            is_counted = not pads.any()
        else:
            fits = given.shape[-2:] in ((1, ids.shape[1]), ids.shape)
            is_counted = fits and ((given.numpy(force=True) == right) | (right < 0)).all()
        if not is_counted:
            raise Unshareable("the positions do not count each row's tokens from 0")
        return cls(arguments, ids.long().numpy(force=True), pads.tolist(), zeros)

    def after(self, start: int) -> Arguments:
        """The arguments for the positions from `start` on."""
        return self.arguments | {name: each[..., start:] for name, each in self._by_token().items()}

    def part(self, row: int, first: int, end: int) -> Arguments:
        """The arguments for some of one row's tokens, without its padding."""
        pad = self.pads[row]
        arguments = self.arguments | {"attention_mask": None}
        for name, each in self._by_token().items():
            own = row % each.shape[-2]
            arguments[name] = each[..., own : own + 1, pad + first : pad + end]
        return arguments | ({"logits_to_keep": 1} if "logits_to_keep" in arguments else {})

    def _by_token(self) -> dict[str, torch.Tensor]:
        names = ("input_ids", "position_ids", *self.zeros)
        return {name: each for name in names if (each := self.arguments.get(name)) is not None}


def _pads_of(mask: object, rows: int, length: int) -> Ids:
    if mask is None:
        return np.zeros(rows, np.int64)
    if isinstance(mask, torch.Tensor) and mask.shape == (rows, length):
        shown = mask.bool().numpy(force=True)
        pads: Ids = shown.argmax(1)
        if (pads + shown.sum(1) == length).all():
            return pads
    raise Unshareable("the mask hides more than padding at the left")


class Rotary:
    """The lengths at which a model's rotary frequencies change."""

    def __init__(self, model: PreTrainedModel) -> None:
        config = model.config.get_text_config(decoder=True)
        rope = getattr(config, "rope_parameters", None) or {}
        kinds = [each for each in (rope, *rope.values()) if isinstance(each, Mapping)]
        self._steps = [
            each["original_max_position_embeddings"]
            for each in kinds
            if each.get("rope_type") == "longrope"
        ]
        is_dynamic = any("dynamic" in each.get("rope_type", "") for each in kinds)
        self._end = config.max_position_embeddings if is_dynamic else None

    def stage(self, length: int) -> int:
        """Texts of one stage have the same frequencies. A short one's is 0."""
        if self._end is not None and length >= self._end:
            raise Unshareable("the rotary frequencies depend on the length of this text")
        return sum(length > step for step in self._steps)
