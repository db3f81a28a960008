"""A model's forward hooks. One that only looks does not stop reuse; one that changes a value does,
as nobody can tell what it depends on."""

import threading
from collections.abc import Callable, Iterable, MutableMapping
from contextvars import ContextVar
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from ._latent import Expanded, projection_of

Hook = Callable[..., Any]
Table = MutableMapping[int, Hook]

# While it is set, it collects the kinds of the hooks that change something in this thread.
changers: ContextVar[set[int] | None] = ContextVar("changers", default=None)
_lock = threading.Lock()


def has_global_hooks() -> bool:
    hooks = torch.nn.modules.module
    return bool(hooks._global_forward_hooks or hooks._global_forward_pre_hooks)


class Watched:
    """It stands in for a hook while some call of `generate` watches that."""

    def __init__(self, hook: Hook) -> None:
        self.hook, self.watchers = hook, 0

    def __call__(self, module: torch.nn.Module, *given: object) -> object:
        if (found := changers.get()) is None:
            return self.hook(module, *given)
        leaves = tree_leaves(given)
        copies = [(each, each.clone()) for each in leaves if _has_memory(each)]
        projections = [source for each in leaves if (source := projection_of(each))]
        result = self.hook(module, *given)
        is_same = (
            (result is None or any(_are_same(result, each) for each in (given, *given)))
            and _are_same(leaves, given)
            and all(torch.equal(*pair) for pair in copies)
            and not any(each.was_changed() for each in projections)
        )
        if not is_same:
            found.add(_kind_of(self.hook))
        return result


class Hooks:
    """Those of some modules, but for transformers' own, which collect hidden states."""

    def __init__(self, modules: Iterable[torch.nn.Module]) -> None:
        self._all: list[tuple[Table, int, Hook]] = []
        self._watched: list[tuple[Table, int, Watched]] = []
        self.kinds: list[tuple[int, int]] = []  # each one's module, and its code
        for number, module in enumerate(modules):
            for table in (module._forward_pre_hooks, module._forward_hooks):
                for key, hook in list(table.items()) if table else ():
                    hook = hook.hook if isinstance(hook, Watched) else hook
                    if getattr(hook, "__module__", None) != "transformers.utils.output_capturing":
                        self._all.append((table, key, hook))
                        self.kinds.append((number, _kind_of(hook)))

    def watch(self) -> None:
        with _lock:
            for table, key, _ in self._all:
                if (hook := table.get(key)) is not None:
                    table[key] = watched = hook if isinstance(hook, Watched) else Watched(hook)
                    watched.watchers += 1
                    self._watched.append((table, key, watched))

    def stop_watching(self) -> None:
        with _lock:
            while self._watched:
                table, key, watched = self._watched.pop()
                watched.watchers -= 1
                if watched.watchers == 0 and key in table:
                    table[key] = watched.hook


def _has_memory(value: object) -> bool:
    if isinstance(value, Expanded):
        return value.source.result is not None
    return type(value) is torch.Tensor


def _kind_of(hook: Hook) -> int:
    """The same for a hook that is made anew for each call."""
    function = getattr(hook, "func", hook)
    return hash(getattr(function, "__code__", type(function)))


def _are_same(ours: object, theirs: object) -> bool:
    return [*map(id, tree_leaves(ours))] == [*map(id, tree_leaves(theirs))]
