"""One layer of a transformers cache."""

import weakref
from collections.abc import Sequence

import numpy as np
import torch
from transformers.cache_utils import CacheLayerMixin

from .. import ArgumentError, CacheConfig, PagedCache
from ._followed import Source, compute_living
from ._latent import Latent
from ._lazy import CPU
from ._mapped import Mappable
from ._padding import Flags, Padding
from ._rows import EXACT, PRECISIONS, SLACK, Form, PagedRows, Rows, Write
from ._stored import READ_ONLY, Stored, TokenRange
from ._tracing import refuse_tracing
from ._trade import Trade


class Layer(CacheLayerMixin):  # type: ignore[no-untyped-call]
    """A cache layer that takes its shape from its first tokens.

    Its `length` counts positions, as transformers does. What is `held` may be behind in two ways:

    - Where tokens share scales, padding would cost the others accuracy, and a prompt must attend
      chunk by chunk. So `update` defers its tokens until attention, which has the mask. It also
      defers them on a ModelCache, which stores no padding either.
    - `crop` leaves its tokens until the next change, as an assistant model may still read them.

    Only the methods of transformers' own layers are public.
    """

    is_croppable = True
    is_sparse = False
    trade = Trade()  # for attention to its tokens

    def __init__(
        self, config: CacheConfig, window: int | None, is_cross: bool, rank: int | None = None
    ) -> None:
        self.config = config
        self.rank = rank  # of MLA's latents, which a model gives as keys with one head
        self.is_cross = is_cross  # its keys are an encoder's
        self.sliding_window = window
        self.is_sliding = window is not None
        self.record_past = False
        self.is_on_trial = False  # in `_store.try_out`, where attention sets the next three flags
        self.has_readers = False  # other layers attend to its keys
        self.has_looked_ahead = False  # a query has seen a later key
        self.needs_padding = False  # its indexer counts padding among the keys
        self.edits = 0  # counts the changes other than appending
        self.is_in_step = False
        self.step_mask: Flags | None = None  # the running model's 2D mask, where that is known
        self.reset()

    def reset(self) -> None:
        self._drop_tokens()

    def _drop_tokens(self) -> None:
        self.is_initialized = False
        self.values_are_keys = True  # the model has always given one tensor for both
        self.derived: list[weakref.ref[Source]] = []  # lazy, from its tokens in this step
        self.length = 0
        self.has_beams = False
        self.has_failed = False  # it lacks tokens that other layers may have
        self.edits += 1
        self._held: Rows | None = None
        self._deferred: tuple[torch.Tensor, torch.Tensor] | None = None
        self._recorded = 0  # the positions that the next `crop` may take back

    def lazy_initialization(self, key_states: torch.Tensor, value_states: torch.Tensor) -> None:
        if key_states.dtype not in PRECISIONS or key_states.dim() != 4:
            raise ArgumentError(
                f"kvattn: the model's keys are {key_states.dtype} with {key_states.dim()} axes; "
                "a cache takes float32, float16 or bfloat16, as [batch][head][token][dim]"
            )
        rows, heads, _, key_dim = key_states.shape
        value_dim = value_states.shape[-1]
        form = Form(heads, key_dim, value_dim, key_states.dtype, is_sparse=self.is_sparse)
        joined = form.joined(self.config) if (heads, key_dim) == (1, self.rank) else None
        form = joined or form.configured(self.config)
        self.hold(form, PagedRows(form, rows, self.sliding_window), self.is_on_trial)
        self.device = key_states.device

    def start_with_latents_apart(self) -> None:
        """Empties it. If it had MLA's latents, it now holds what the model gives, as it is."""
        form = self.form
        keys, values = form.as_given(*self.read(range(self.rows), 0, 0))
        self._drop_tokens()
        apart = Form(form.heads, keys.shape[3], values.shape[3], form.dtype).configured(self.config)
        self.hold(apart, PagedRows(apart, len(keys), self.sliding_window))

    def hold(self, form: Form, rows: Rows, defers: bool = False) -> None:
        """Makes these its tokens. If it `defers`, or its tokens share scales, it skips padding."""
        self.form, self.dtype, self.device = form, form.dtype, CPU
        self._held, self.length = rows, rows.length
        by_channel = form.config.key_cache_group_size == "channel"
        formats = f"{form.config.key_cache_precision} {form.config.value_cache_precision}"
        self.defers = defers or by_channel or "compact" in formats
        self.needs_chunks = "compact" in formats or (by_channel and formats.startswith("u4"))
        self.is_initialized = True

    @property
    def held(self) -> Rows:
        assert self._held is not None
        return self._held

    @property
    def rows(self) -> int:
        return 0 if self._held is None else self._held.count

    @property
    def deferred(self) -> int:
        return 0 if self._deferred is None else self._deferred[0].shape[2]

    @property
    def paged(self) -> PagedCache:
        """The cache with the layer's tokens, and no others."""
        return self.settled().paged

    def settled(self) -> Rows:
        """What is held, once it has caught up."""
        held = self.held
        self.append_deferred()
        if self.length < held.length:
            held.truncate(self.length)
            self.edits += 1
        return held

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def update(
        self, key_states: torch.Tensor, value_states: torch.Tensor, *args: object, **kwargs: object
    ) -> tuple[torch.Tensor, torch.Tensor]:
        refuse_tracing(key_states, value_states, may_be_traced=not self.is_in_step)
        rows, count = key_states.shape[0], key_states.shape[-2]
        if self.length == 0 and not (self._held and self._held.is_lent):
            self._drop_tokens()
            self.lazy_initialization(key_states, value_states)
        elif rows != self.rows:
            self._expand_to(rows)
        held, first = self.settled(), self._first_visible()
        self.values_are_keys &= key_states is value_states
        key_states, value_states = self.form.as_stored(key_states, value_states)
        if self.is_sliding:
            self._recorded = self._recorded + count if self.record_past else 0
        is_deep = self.defers and self.is_in_step and count > EXACT and self.length > 0
        held.prepare(self._recorded, has_checkpoint=is_deep)
        if self.defers and count > 0:
            self._deferred = key_states.clone(), value_states.clone()  # the caller may reuse them
            self.length += count
        else:
            self._append(key_states, value_states, held.padding, None)
        tokens = TokenRange(self, first, self.length, self.edits, is_for_model=True)
        kind = Latent if self.form.is_latent else Mappable if self.is_sparse else Stored
        return kind.of(tokens, is_keys=True), kind.of(tokens, is_keys=False)

    def append_deferred(self, padding: Padding | None = None, write: Write | None = None) -> None:
        """As `Rows.append`. Without `padding`, it goes by the step's mask."""
        if self._deferred is None:
            return
        if padding is None:
            padding, mask = self.held.padding, self.step_mask
            if mask is not None and mask.shape == (self.rows, self.length):
                padding = self.held.padding_after(mask, 0, self.held.length)
        (keys, values), self._deferred = self._deferred, None
        self._append(keys, values, padding, write)

    def append_for_reader(self) -> None:
        """As `append_deferred`, if the model reads the keys itself.

        An indexer that does may take any padding after a row's first token for text. So that stays.
        """
        mask, held, shape = self.step_mask, self.held, (self.rows, self.length)
        if not (self.is_sparse and self.deferred) or mask is None or mask.shape != shape:
            return self.append_deferred()
        shown = np.logical_or.accumulate(mask, 1)
        shown[:, : held.length] = mask[:, : held.length]
        self.append_deferred(held.padding_after(shown, 0, held.length))

    def read(self, rows: range, first: int, end: int) -> tuple[torch.Tensor, torch.Tensor]:
        """Copies positions out. Deferred tokens are not yet rounded."""
        keys, values = (
            torch.empty(len(rows), self.form.heads, end - first, dim, dtype=self.dtype, device=CPU)
            for dim in (self.form.key_dim, self.form.value_dim)
        )
        held = self.held.length
        old = max(min(end, held) - first, 0)
        for i, row in enumerate(rows):
            self.held.read(row, first, keys[i, :, :old], values[i, :, :old])
            if self._deferred is not None and end > held:
                for whole, new in zip((keys, values), self._deferred, strict=True):
                    whole[i, :, old:] = new[row, :, first + old - held : end - held]
        return keys, values

    @property
    def keys(self) -> torch.Tensor | None:
        return self._current(is_keys=True)

    @keys.setter
    def keys(self, _: torch.Tensor | None) -> None:
        raise ArgumentError(READ_ONLY)

    @property
    def values(self) -> torch.Tensor | None:
        return self._current(is_keys=False)

    @values.setter
    def values(self, _: torch.Tensor | None) -> None:
        raise ArgumentError(READ_ONLY)

    def get_seq_length(self) -> int:
        return self.length

    def get_max_length(self) -> int:
        return self.sliding_window or -1

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        first = self._first_visible()
        return self.length - first + query_length, first

    def activate_past_recording(self, **kwargs: object) -> None:
        """From here on, `crop` can take back all that was appended since the last `crop`."""
        self.record_past = True

    def check_crop(self, tokens_to_remove: int) -> None:
        """Raises ArgumentError unless `crop` would succeed."""
        self._length_after_crop(tokens_to_remove)

    def _length_after_crop(self, tokens_to_remove: int) -> int:
        if tokens_to_remove > 0:
            raise ArgumentError(
                f"kvattn: crop takes a negative count of tokens, not {tokens_to_remove}"
            )
        self.append_deferred()
        length = max(self.length + int(tokens_to_remove), 0)
        if length < self.length and not self.held.can_truncate(length):
            raise ArgumentError(
                f"kvattn: cannot crop {self.length - length} tokens; a sliding layer keeps only "
                f"{SLACK} beyond its window, unless you call activate_past_recording() before you "
                "add them"
            )
        return length

    def crop(self, tokens_to_remove: int) -> None:
        self.length = self._length_after_crop(tokens_to_remove)
        self._recorded = 0

    def commit(self) -> None:
        """Ends a step in which every layer has appended its tokens."""
        compute_living(self.derived)  # a hook may have kept some
        if self._held is not None:
            self._held.end_checkpoint()

    def undo(self, rows: int, length: int) -> None:
        """Goes back to the size that it had before a step, which may have failed anywhere."""
        self.derived.clear()
        if length == 0:
            self._drop_tokens()
            return
        self.held.end_checkpoint(goes_back=True)
        self.length, self._deferred = min(self.length, self.held.length), None
        self.edits += 1
        self.length = self._length_after_crop(length - self.length)
        if rows != self.rows:
            self.fork_rows(range(0, self.rows, self.rows // rows))
        self.has_failed = False

    def reorder_cache(self, beam_idx: torch.Tensor) -> None:
        self.fork_rows(beam_idx.tolist())
        self.has_beams = True

    def batch_repeat_interleave(self, repeats: int) -> None:
        self.fork_rows([row for row in range(self.rows) for _ in range(repeats)])

    def batch_select_indices(self, indices: torch.Tensor) -> None:
        if self.rows > 0:
            self.fork_rows(torch.arange(self.rows)[indices].tolist())

    def fork_rows(self, parents: Sequence[int]) -> None:
        if self.length > 0:
            self.settled().fork(parents)
            self.edits += 1

    def _expand_to(self, rows: int) -> None:
        """For beams and for several samples, `generate` repeats its inputs but not the cache."""
        if rows % self.rows != 0:
            raise ArgumentError(f"kvattn: the batch has {rows} rows, and the cache {self.rows}")
        self.batch_repeat_interleave(rows // self.rows)

    def _append(
        self, keys: torch.Tensor, values: torch.Tensor, padding: Padding, write: Write | None
    ) -> None:
        held = self.held
        self.length, self.has_failed = held.length, True  # until it has succeeded
        held.append(keys, values, padding, write)
        self.length, self.has_failed = held.length, False

    def _first_visible(self) -> int:
        """The first position that the next token's query can see."""
        return max(self.length - self.sliding_window + 1, 0) if self.sliding_window else 0

    def _current(self, is_keys: bool) -> torch.Tensor | None:
        if not self.is_initialized:
            return None
        first = self._first_visible()
        return Stored.of(TokenRange(self, first, self.length, self.edits, False), is_keys)

    def __repr__(self) -> str:
        config = self.config if self._held is None else self.form.config
        sizes = f"rows={self.rows}, tokens={self.length}, window={self.sliding_window}"
        return f"{type(self).__name__}({config!r}, {sizes})"
