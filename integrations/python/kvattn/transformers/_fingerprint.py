"""A model's fingerprint, for its prompt files. Files hold it, so its formula must never change."""

import hashlib
import re

import torch
from torch.utils._pytree import tree_leaves

BLOCK = 4096  # bytes that are summed as one, so that the hash does not limit the speed
PIECE = 1 << 22  # numbers that are converted at once


def fingerprint(model: torch.nn.Module) -> int:
    """64 bits, never all 0, from every weight and from the rotary frequencies.

    It is the same whether a checkpoint was loaded in float32 or in bfloat16. Of a weight's name it
    takes only the layers' numbers, as wrappers and releases of transformers change the rest.
    """
    rotary = {name: each for name, each in model.named_buffers() if "original_inv_freq" in name}
    digests = {
        _digest(".".join(re.findall(r"\.(\d+)\.", name)), tensor)
        for name, entry in (model.state_dict() | rotary).items()
        for tensor in tree_leaves(entry)
        if isinstance(tensor, torch.Tensor) and not tensor.is_meta
    }
    whole = hashlib.blake2b(b"".join(sorted(digests)), digest_size=8)
    return int.from_bytes(whole.digest(), "little") or 1


def _digest(layer: str, tensor: torch.Tensor) -> bytes:
    if tensor.is_quantized or type(tensor) is not torch.Tensor:
        tensor = tensor.dequantize()
    digest = hashlib.blake2b(layer.encode())
    for piece in tensor.reshape(-1).split(PIECE):  # type: ignore[no-untyped-call]
        dtype = torch.bfloat16 if piece.is_floating_point() else piece.dtype
        data = piece.to("cpu", dtype, copy=True).view(torch.uint8)
        blocks = len(data) // BLOCK
        sums = data[: blocks * BLOCK].view(torch.int64).view(blocks, BLOCK // 8).sum(1)
        digest.update(sums.numpy().tobytes() + data[blocks * BLOCK :].numpy().tobytes())
    return digest.digest()
