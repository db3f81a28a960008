"""Tells objects apart over time, which `id` cannot: a new object often gets a dead one's."""

import itertools
import weakref

_numbers: dict[int, tuple[int, object]] = {}  # by `id`, with the weak reference that removes it
_counter = itertools.count()


def number_of(value: object) -> int | None:
    """No other object ever gets the same. None if its type has no weak references."""
    key = id(value)
    if key not in _numbers:
        forget = _numbers.pop  # the module's globals may be gone before the object is
        try:
            reference = weakref.ref(value, lambda _: forget(key, None))
        except TypeError:
            return None
        _numbers.setdefault(key, (next(_counter), reference))
    return _numbers[key][0]
