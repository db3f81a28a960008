"""The warning for work that kvattn cannot do in its usual way."""

import warnings


class FallbackWarning(UserWarning):
    """Some of the work takes a slower or less accurate way than kvattn's usual one."""


def warn_of_fallback(cause: str) -> None:
    """Python's default filter shows each cause once."""
    warnings.warn(f"kvattn: {cause}", FallbackWarning, stacklevel=1)
