"""One call of `generate` on a model's ModelCache.

The cache borrows its sequences in the first forward pass. At the first pass that the ModelCache
cannot take, it copies them out, and goes on as one from `make_cache`.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from transformers import PreTrainedModel

from .. import CapacityError
from ._cache import Cache
from ._history import History
from ._lent import Batch
from ._passes import Arguments, Pass, Rotary
from ._prefixes import Prefixes
from ._resuming import Resuming
from ._rows import SLACK
from ._snapshot import Snapshot
from ._store import Store, Unshareable
from ._trade import Trade
from ._watching import Hooks, changers, has_global_hooks

Forward = Callable[[Cache, Arguments], object]  # one plain pass

CHANGING_HOOK = "a hook changes the model's values"
TOO_LONG = "the text does not fit the budget"


class Loan:
    """The caller must `end` it. Until then, it is its cache's `_loan`."""

    def __init__(
        self, model: PreTrainedModel, prefixes: Prefixes, cache: Cache, is_assistant: bool
    ) -> None:
        self.model, self.cache = model, cache
        self._prefixes, self._is_assistant = prefixes, is_assistant
        self._rotary = Rotary(model)
        self._store: Store | None = None  # None until the first pass
        self._sequences: list[int] = []
        self._batch: Batch | None = None
        self._snapshot: Snapshot | None = None
        self._hooks = Hooks(())
        self._stage = 0  # of the rotary frequencies
        self._reused = 0
        cache._loan = self

    def forward(self, run: Forward, arguments: Arguments) -> object:
        is_first = self._batch is None
        try:
            own = self._begin(run, arguments)
        except (Unshareable, CapacityError) as error:
            obstacle = TOO_LONG if isinstance(error, CapacityError) else str(error)
        else:
            assert self._batch is not None
            result, is_changed = self._take(run, self._batch, self.cache, own)
            if not is_changed:
                return result
            obstacle = CHANGING_HOOK
            if not is_first or own is arguments:
                self.end(obstacle=obstacle)
                return result
        if is_first:
            self._reused = 0
        self.end(keeps_tokens=not is_first, obstacle=obstacle)
        return run(self.cache, arguments)

    def reorder(self, parents: list[int]) -> None:
        try:
            if self._batch is not None:
                self._batch.reorder(parents)
        except CapacityError:
            self.end(obstacle=TOO_LONG)

    def truncate(self, length: int) -> None:
        if self._batch is not None:
            self._batch.truncate(length)

    def reset(self) -> None:
        if self._batch is not None:
            self.end(
                keeps_tokens=False, obstacle="a forward pass failed, or the model started over"
            )

    def end(self, keeps_tokens: bool = True, obstacle: str | None = None) -> None:
        """Leaves the cache with a copy of its tokens, or empty."""
        if self.cache._loan is not self:
            return
        self.cache._loan = None
        if self._batch is None:  # PEFT's prefix tuning, for one, brings a cache of its own
            obstacle = obstacle or "the model did not run on the cache that generate made"
        self._prefixes.last_call = self._reused, obstacle
        try:
            self._hooks.stop_watching()
            if self._batch is not None:
                self._batch.undo()
                self._batch.copy_out(self.cache) if keeps_tokens else self.cache._start_over()
        finally:
            if self._store is not None and self._snapshot is not None:
                if self._has_changed(self._snapshot):
                    self._prefixes.era += 1
                while self._sequences:
                    self._store.cache.release(self._sequences.pop())

    def _has_changed(self, before: Snapshot) -> bool:
        now = Snapshot(self.model)
        has_other_hooks = has_global_hooks() or Hooks(now.modules[1:]).kinds != self._hooks.kinds
        return has_other_hooks or not before.looks_like(now)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _begin(self, run: Forward, arguments: Arguments) -> Arguments:
        """Opens a step, and returns the arguments for its tokens."""
        past = 0 if self._batch is None else self._batch.length
        given = Pass.of(arguments, past)
        stage = self._rotary.stage(past + given.ids.shape[1] - min(given.pads))
        if self._batch is None:
            self._stage = stage
            start = self._resume(run, given, stage)
            assert self._batch is not None
            self._batch.begin(self.cache, given.ids[:, start:])
            return given.after(start) if start else arguments
        if stage != self._stage:
            raise Unshareable("the rotary frequencies have changed")
        if given.pads != self._batch.pads:
            raise Unshareable("the batch or its padding has changed")
        self._check_drafts(self._batch.store, given.ids.shape[1])
        self._batch.begin(self.cache, given.ids)
        return arguments

    def _resume(self, run: Forward, prompt: Pass, stage: int) -> int:
        """Lends the cache the prompt's first positions, and returns their number."""
        model, prefixes = self.model, self._prefixes
        snapshot = Snapshot(model)
        hooks = Hooks(snapshot.modules[1:])  # the model's own run outside its forward pass
        if has_global_hooks():
            raise Unshareable("torch has hooks for all modules")
        if any(kind in prefixes.changing_hooks for _, kind in hooks.kinds):
            raise Unshareable(CHANGING_HOOK)
        store = prefixes.store_for(model, snapshot, self.cache, prompt.zeros)
        if store.states and any(prompt.pads):
            raise Unshareable("the padding would be part of a recurrent state")
        if store.needs_padding and any(prompt.pads):
            raise Unshareable("the padding would be part of the blocks that the model chooses")
        length, needed = prompt.ids.shape[1], self._logits_needed(prompt)
        self._check_drafts(store, needed)
        # A hook may tell a prompt from decoding by its length.
        latest = max(length - max(needed, 2 if hooks.kinds else 1), 0)
        scope = snapshot.digest(prefixes.era, stage, prompt.zeros, hooks.kinds)
        catch_up = partial(self._catch_up, run, store, prompt)
        resuming = Resuming(store, scope, prompt, self._sequences, catch_up)
        if stage > 0 and not resuming.is_one_prompt:
            raise Unshareable("the rotary frequencies depend on the batch's longest prompt")

        self._store, self._snapshot, self._hooks = store, snapshot, hooks
        hooks.watch()
        start = resuming.start(latest, may_run=stage == 0)
        self._reused = resuming.reused
        prefixes.last_call = self._reused, None
        self._batch = self._lend(store, self.cache, self._sequences, prompt.pads, start)
        whole = History.of(prompt.arguments["input_ids"], prompt.arguments.get("attention_mask"))
        self.cache._history = whole.fitted(whole.rows, start)
        return start

    def _has_drafts(self) -> bool:
        return any(getattr(layer, "record_past", False) for layer in self.cache.layers)

    def _logits_needed(self, prompt: Pass) -> int:
        kept: Any = prompt.arguments.get("logits_to_keep")
        if kept is None and not self._has_drafts():
            return 1
        return kept if isinstance(kept, int) and kept > 0 else prompt.ids.shape[1]

    def _check_drafts(self, store: Store, tokens: int) -> None:
        """So many tokens of a pass may be taken back; or for an assistant, those of many passes."""
        is_deep = store.has_windows and (tokens > SLACK or self._is_assistant)
        if (store.states or is_deep) and self._has_drafts():
            raise Unshareable("a window or a recurrent state could not take these drafts back")

    def _lend(
        self, store: Store, cache: Cache, sequences: list[int], pads: list[int], length: int
    ) -> Batch:
        batch = Batch(store, cache, sequences, pads, length)
        batch.keeps_new = bool(self._hooks.kinds)
        return batch

    def _catch_up(
        self,
        run: Forward,
        store: Store,
        prompt: Pass,
        row: int,
        sequence: int,
        first: int,
        end: int,
    ) -> None:
        cache = Cache(config=self.model.config)
        cache._take_over(self.model, store.configs, False, Trade(self._prefixes.sample_below))
        batch = self._lend(store, cache, [sequence], [0], first)
        arguments = prompt.part(row, first, end)
        arguments["cache"] = cache
        try:
            batch.begin(cache, arguments["input_ids"].long().numpy())
            if self._take(run, batch, cache, arguments)[1]:
                raise Unshareable(CHANGING_HOOK)
        finally:
            batch.undo()

    def _take(
        self, run: Forward, batch: Batch, cache: Cache, arguments: Arguments
    ) -> tuple[object, bool]:
        """Runs and commits an open step. Also returns whether a hook has changed it."""
        found: set[int] = set()
        token = changers.set(found) if self._hooks.kinds else None
        try:
            result = run(cache, arguments)
        finally:
            if token is not None:
                changers.reset(token)
        if found:
            self._prefixes.era += 1
            self._prefixes.changing_hooks |= found
        batch.commit(cache)
        return result, bool(found)
