"""What the tests of scaled_dot_product_attention share."""

import pytest
import torch

from kvattn import _core
from kvattn.torch import _sdpa_call


def qkv(
    queries: int = 70, keys: int = 90, dtype: torch.dtype = torch.float32, dim: int = 32
) -> list[torch.Tensor]:
    return [torch.randn(2, n, 4, dim).to(dtype).transpose(1, 2) for n in (queries, keys, keys)]


def kept_calls(monkeypatch: pytest.MonkeyPatch) -> list[str]:
    """The arithmetic of each call that the kernels have answered. None is too small for them."""
    calls, attend = [], _core.attend

    def counted(*arguments: object, **options: object) -> None:
        attend(*arguments, **options)
        calls.append(options["arithmetic"])

    monkeypatch.setattr(_core, "attend", counted)
    monkeypatch.setattr(_sdpa_call, "may_gain", lambda *_: True)
    return calls
