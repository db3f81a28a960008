"""What an enabled model keeps between calls. It has no reference to the model."""

import contextlib
import threading
from dataclasses import dataclass

import torch
from transformers import PreTrainedModel

from ._cache import Cache, Configs
from ._snapshot import Snapshot
from ._store import Store, Unshareable, refusing_randomness, try_out
from ._watching import Hooks

TRIALS = 1024  # that are remembered, of each outcome


@dataclass(frozen=True, kw_only=True)
class Usage:
    """What `usage` returns.

    Attributes:
        reused: The tokens that the last call of `generate` did not compute again, in all its rows.
        obstacle: Why that call could not reuse or keep a prefix, or None.
        bytes_used: What the prefixes and the running calls hold.
        bytes: The budget.
    """

    reused: int
    obstacle: str | None
    bytes_used: int
    bytes: int


class Prefixes:
    def __init__(self, configs: Configs, budget: int, layers: int, sample_below: float) -> None:
        self.configs, self.budget = configs, budget
        self.sample_below = sample_below  # it never changes, as the stored keys depend on it
        self.layers = layers  # of the model's cache, when it was enabled
        self.last_call: tuple[int, str | None] = 0, None
        self.era = 0  # it is part of each scope, so raising it ends all reuse of what is stored
        self.changing_hooks: set[int] = set()
        self._lock = threading.RLock()
        self._form: object = None  # what the next three depend on
        self._store: Store | None = None
        self._passed: set[int] = set()  # the trials, by the model's digest
        self._failed: dict[int, str] = {}  # by its text and hooks, so that no weight is read

    def usage(self) -> Usage:
        store, (reused, obstacle) = self._store, self.last_call
        used = 0 if store is None else store.cache.bytes_used()
        return Usage(reused=reused, obstacle=obstacle, bytes_used=used, bytes=self.budget)

    def store_for(
        self, model: PreTrainedModel, snapshot: Snapshot, cache: Cache, zeros: tuple[str, ...]
    ) -> Store:
        """Tries the model out if it has changed in any way. Raises Unshareable."""
        if self.budget == 0:
            raise Unshareable("the budget is 0")
        if snapshot.obstacle:
            raise Unshareable(snapshot.obstacle)
        case = hash((snapshot.text, zeros, *Hooks(snapshot.modules).kinds))
        form = (
            [(p.shape, p.dtype) for p in snapshot.tensors if isinstance(p, torch.nn.Parameter)],
            [(type(layer), getattr(layer, "sliding_window", None)) for layer in cache.layers],
            torch.is_autocast_enabled("cpu") and torch.get_autocast_dtype("cpu"),
            model.config._attn_implementation,
        )
        with self._lock:
            if form != self._form:
                self._form, self._store, self._passed, self._failed = form, None, set(), {}
            for trials in self._passed, self._failed:
                if len(trials) > TRIALS:
                    trials.clear()
            if case in self._failed:
                raise Unshareable(self._failed[case])
            if (digest := snapshot.digest(zeros)) not in self._passed:
                if obstacle := self._try_out(model, zeros):
                    self._failed[case] = obstacle
                    raise Unshareable(obstacle)
                self._passed.add(digest)
            assert self._store is not None
            return self._store

    def _try_out(self, model: PreTrainedModel, zeros: tuple[str, ...]) -> str | None:
        is_training = any(module.training for module in model.modules())
        try:
            with refusing_randomness() if is_training else contextlib.nullcontext():
                sample = try_out(model, zeros)
        except Unshareable as obstacle:
            return str(obstacle)
        except Exception as error:  # it may need other inputs, or a hook may expect a longer text
            raise Unshareable(f"the model failed on a few plain ids: {error!r}") from None
        self._store = self._store or Store(sample, self.configs, self.budget)
        return None
