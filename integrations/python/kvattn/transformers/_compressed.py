"""A cache layer of a sparse model, which has streams beside its keys and values."""

import copy
from collections import defaultdict
from collections.abc import Sequence

import torch
from transformers.cache_utils import DynamicCompressedLayer

from .. import ArgumentError
from ._layer import Layer
from ._lazy import CPU
from ._scores import StreamView
from ._streams import INDEX, PagedStream, Stream, StreamForm, StreamPart
from ._tracing import refuse_tracing


class Tails(DynamicCompressedLayer):
    """Stock's layer, whose streams have no dims. It keeps their lengths and unfinished groups."""

    positions = 0

    def get_seq_length(self) -> int:
        return self.positions

    def copied(self) -> "Tails":
        """Stock replaces the tensors, and does not change them."""
        other = copy.copy(self)
        other.compressed_states = dict(self.compressed_states)
        other.compression_tails = dict(self.compression_tails)
        history = {name: list(steps) for name, steps in self.compression_history.items()}
        other.compression_history = defaultdict(list, history)
        return other

    def cropped(self, tokens_to_remove: int) -> "Tails":
        if self.positions + tokens_to_remove <= 0:
            return Tails()  # type: ignore[no-untyped-call]
        other = self.copied()
        try:
            other.crop(tokens_to_remove)
        except RuntimeError:
            raise ArgumentError(
                f"kvattn: cannot crop {-tokens_to_remove} tokens; a layer that pools its keys "
                "cannot take them apart, unless you call activate_past_recording() before you add "
                "them"
            ) from None
        other.positions += tokens_to_remove
        return other

    def of_rows(self, parents: Sequence[int]) -> "Tails":
        other, rows = self.copied(), list(parents)
        for tensors in other.compressed_states, other.compression_tails:
            tensors.update({name: each[rows] for name, each in tensors.items()})
        for steps in other.compression_history.values():
            steps[:] = [(size, counts[rows], groups[rows]) for size, counts, groups in steps]
        return other


class CompressedLayer(Layer):
    """A layer may have only streams, if it attends to another's keys.

    A stream's tokens need no cropping or undoing: the next write replaces what follows its place.
    """

    is_sparse = True

    def reset(self) -> None:
        super().reset()
        self.streams: dict[str, Stream] = {}
        self._tails = Tails()  # type: ignore[no-untyped-call]
        self._before: Tails | None = None  # the open step

    @property
    def compression_tails(self) -> dict[str, torch.Tensor]:
        return self._tails.compression_tails

    @property
    def rows(self) -> int:
        return super().rows or max((each.rows for each in self.streams.values()), default=0)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def update_compressed_states(
        self,
        states: torch.Tensor,
        attention_mask: torch.Tensor,
        query_length: int,
        group_size: int = 1,
        name: str = INDEX,
        tail: torch.Tensor | None = None,
        groups: torch.Tensor | None = None,
    ) -> torch.Tensor:
        """As stock's. The mask counts the tokens before each position, and is no mask of ours."""
        refuse_tracing(states, may_be_traced=not self.is_in_step)
        if self.streams and len(states) != self.rows:
            self._expand_to(len(states))
        if self.is_in_step and self._before is None:
            self._before = self._tails
        if name in self.streams:
            places = (attention_mask[:, [-query_length - 1, -1]] // group_size).T.tolist()
        else:  # the mask may be that of packed sequences
            form = StreamForm.of(states, group_size, name)
            self.streams[name] = PagedStream(form, len(states), self.config)
            places = [[0] * len(states)] * 2
        stream, tails = self.streams[name], self._tails.copied()
        stream.write(states, *places)
        tails.record_past, tails.positions = self.record_past, attention_mask.shape[-1] - 1
        outline = tails.update_compressed_states(
            states.new_empty(*states.shape[:2], 0),
            attention_mask,
            query_length,
            group_size,
            name,
            tail,
            groups,
        )
        self._tails = tails
        return StreamView.of(StreamPart(stream, outline.shape[1], stream.form.dtype))

    def hold_index(self, stream: Stream) -> None:
        """Makes these the index keys of the tokens that it holds. A tail is the caller's to set."""
        self.streams[INDEX], self._tails.positions = stream, self.length
        if self.length > 0:
            shape = stream.rows, -(-self.length // stream.form.pool), 0
            outline = torch.empty(shape, dtype=stream.form.dtype, device=CPU)
            self._tails.compressed_states[INDEX] = outline

    def check_crop(self, tokens_to_remove: int) -> None:
        super().check_crop(tokens_to_remove)
        self._tails.cropped(int(tokens_to_remove))

    def crop(self, tokens_to_remove: int) -> None:
        tails = self._tails.cropped(int(tokens_to_remove))
        super().crop(tokens_to_remove)
        self._go_back_to(tails)

    def commit(self) -> None:
        super().commit()
        self._before = None

    def undo(self, rows: int, length: int) -> None:
        if self._before is not None:
            self._go_back_to(self._before)
            self._before = None
        super().undo(rows, length)
        if 0 < rows < self.rows:  # it has only streams
            self.fork_rows(range(0, self.rows, self.rows // rows))

    def fork_rows(self, parents: Sequence[int]) -> None:
        super().fork_rows(parents)
        for stream in self.streams.values():
            stream.fork(parents)
        self._tails = self._tails.of_rows(parents)

    def _go_back_to(self, tails: Tails) -> None:
        self._tails = tails
        for name, stream in list(self.streams.items()):
            stream.edits += 1
            if name not in tails.compressed_states and not stream.is_lent:
                del self.streams[name]
