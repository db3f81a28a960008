"""A layer's tokens and then its compressed ones, which a model has concatenated for attention."""

import torch

from .. import attend, merge
from ._choice import Choice, listing_pays
from ._lazy import CPU, LazyTensor, plain
from ._masks import LongerMask
from ._reading import attend_to_cache
from ._rows import Options
from ._stored import Stored, TokenRange, stored_tokens
from ._streams import PagedStream, StreamPart
from ._visibility import Visibility


class Joined(LazyTensor):
    """Attention reads each part where it is stored, and merges the two results."""

    first: Stored
    more: StreamPart

    @classmethod
    def of(cls, first: object, more: StreamPart) -> "Joined | None":
        rows, length, dim = more.shape
        if not isinstance(first, Stored) or first.dtype != more.dtype:
            return None
        if (*first.shape[:2], first.shape[3]) != (rows, 1, dim):
            return None
        joined = cls.blank((rows, 1, first.shape[2] + length, dim), more.dtype)
        joined.first, joined.more = first, more
        return joined

    def compute(self) -> torch.Tensor:
        return torch.cat([plain(self.first), self.more.whole()[:, None]], 2)

    def tokens_for(self, value: torch.Tensor, mask: torch.Tensor | None) -> TokenRange | None:
        """Those of the first part, if these are also the values and the mask has the same parts."""
        if value is not self or self.result is not None or self.more.result is not None:
            return None
        if not isinstance(mask, LongerMask) or mask.result is not None:
            return None
        if mask.shape[::3] != self.shape[::2] or mask.more.shape[3] != self.more.length:
            return None
        return stored_tokens(self.first, self.first)

    def attend(
        self,
        tokens: TokenRange,
        visible: Visibility,
        bias: torch.Tensor,
        query: torch.Tensor,
        out: torch.Tensor,
        options: Options,
    ) -> None:
        """`visible` is for the tokens, and `bias` for the compressed ones."""
        rows, heads, queries, dim = query.shape
        is_seen = bias != -torch.inf
        if (count := int(is_seen.sum(3).max()) if bias.numel() else 0) == 0:
            return attend_to_cache(tokens, visible, query, out, options)
        lse = torch.zeros(rows, heads, queries, dtype=torch.float32, device=CPU)
        attend_to_cache(tokens, visible, query, out, options, lse)

        keys, later = self.more.length, Visibility(bias=bias)
        later.key_ranges = [(0, end) for end in self.more.ends()]
        if listing_pays(queries, count, keys, heads):
            seen, indices = is_seen.byte().topk(count, sorted=False)
            later.choice = Choice(indices.where(seen > 0, -1))
        scale = dim**-0.5 if options["scale"] is None else options["scale"]
        options = options | later.options() | {"scale": scale, "sinks": None}
        requests = later.requests(rows, queries, 0, keys)
        stream = self.more.stream
        assert isinstance(stream, PagedStream)
        part = attend(stream.paged, requests, query, return_lse=True, **options)
        merge([(out, lse), part], out=out)
