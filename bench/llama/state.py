"""Lengthens a sequence that llama.cpp has saved. The format is that of the pinned release."""

import io
import struct

import numpy as np


def repeat_state(state: bytes, times: int) -> bytes:
    """The same keys and values `times` over, at rising positions."""
    source = io.BytesIO(state)
    parts: list[bytes] = []

    def keep(fields: str) -> tuple[int, ...]:
        parts.append(source.read(struct.calcsize(fields)))
        return struct.unpack(fields, parts[-1])

    keep("<IiI")  # a magic number, the sequence, and the number of streams
    (tokens,) = struct.unpack("<I", source.read(4))
    parts.append(struct.pack("<I", tokens * times))
    # A cell starts with its position.
    cells = np.frombuffer(source.read(12 * tokens), np.int32).reshape(tokens, 3)
    cells = np.tile(cells, (times, 1))
    cells[:, 0] = np.arange(tokens * times)
    parts.append(cells.tobytes())

    transposes_values, layers, _, _ = keep("<IIII")
    for is_transposed in [False] * layers + [transposes_values] * layers:
        if is_transposed:
            _, size, rows = keep("<III")  # the type, a value's bytes, and the values of a token
        else:
            (_, size), rows = keep("<IQ"), 1  # the type, and a token's bytes
        parts += [source.read(size * tokens) * times for _ in range(rows)]
    if source.read():
        raise ValueError("this llama.cpp saves a sequence in another format")
    return b"".join(parts)
