"""The exceptions, which match those of the C++ library."""


class Error(RuntimeError):
    """The base of kvattn's errors. The call that raised one has changed nothing."""

    __module__ = "kvattn"


class ArgumentError(Error, ValueError):
    """An argument is wrong. The message names it, and says what would be right."""

    __module__ = "kvattn"


class CapacityError(Error):
    """There is no room, in a cache or in memory."""

    __module__ = "kvattn"


class FileError(Error, OSError):
    """A prompt file cannot be written or read, is damaged, or does not fit the caches."""

    __module__ = "kvattn"
