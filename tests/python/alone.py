"""A script for an environment that has only the wheel and what it requires."""

import importlib.util

import numpy as np

import kvattn

assert importlib.util.find_spec("torch") is None
rows = np.full((3, 1, 8), 2, np.float32)
cache = kvattn.DenseCache("kv_cache_precision=u8", heads=1, key_dim=8, capacity=3)
cache.append(0, rows, rows)
np.testing.assert_allclose(kvattn.attend(cache, 0, rows), rows, rtol=1e-3)
