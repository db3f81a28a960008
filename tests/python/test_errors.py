"""Bad input gets an error that names it, and changes nothing."""

import pickle

import numpy as np
import pytest
import torch

import kvattn
from kvattn import Request, Selection, View, Weights, attend
from reference import normal

Q, K = normal(2, 4, 16), normal(10, 2, 16)
SHARED = normal(2, 4, 10)


@pytest.fixture
def cache():
    made = kvattn.DenseCache(heads=2, key_dim=16, capacity=64, sequences=2)
    made.append(0, K, K)
    return made


def without_memory():
    tensor = torch.ones(2, 4, 16)
    tensor.untyped_storage().resize_(0)
    return tensor


@pytest.mark.parametrize(
    ("queries", "words"),
    [
        (None, "queries is a NoneType"),
        (Q.tolist(), "queries is a list"),
        (Q.astype(np.float64), "queries has type float64"),
        (Q.astype(">f4"), "queries .* cannot be shared"),
        (Q.astype(object), "queries .* cannot be shared"),
        (Q[0], r"queries has shape \(4, 16\)"),
        (np.float32(1), "queries"),
        (Q[..., :8], "queries are 2 x 4 x 8"),
        (Q[:, :3], "queries have 3 heads"),
        (np.stack([Q, Q]), "each of the 1 sequences"),
        (np.zeros(513, np.uint8)[1:].view(np.float32).reshape(2, 4, 16), "queries is not aligned"),
        (torch.ones(2, 4, 16, device="meta"), "queries is on the device meta"),
        (torch.ones(2, 4, 16).to_sparse(), "queries .* cannot be shared"),
        (torch.ones(2, 4, 16, dtype=torch.int32), "queries has type torch.int32"),
        (torch.ones(2, 4, 16, dtype=torch.cfloat).conj().imag, "queries is a lazily negated"),
        (without_memory, "queries"),
    ],
)
def test_wrong_queries(cache, queries, words):
    with pytest.raises(kvattn.ArgumentError, match=words):
        attend(cache, 0, queries() if callable(queries) else queries)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"out": np.broadcast_to(np.float32(0), Q.shape)}, "out is read-only"),
        ({"out": torch.zeros(1).expand(2, 4, 16)}, "overlap"),
        ({"out": np.empty((4, 2, 16), np.float32)}, r"out has shape .* must be \(2, 4, 16\)"),
        ({"out": Q}, "out lies within the memory of queries"),
        ({"arithmetic": "quick"}, "fast, exact, relaxed"),
        ({"sinks": [1.0]}, "sinks has 1 entries"),
        ({"sinks": {1, 2, 3, 4}}, "sinks is a set"),
        ({"sinks": []}, "sinks"),
        ({"sinks": ["a"] * 4}, "sinks"),
        ({"sinks": [[1], [2, 3]]}, "sinks"),
        ({"scale": float("nan")}, "scale"),
        ({"window": 0}, "window"),
        ({"bias": np.zeros((3, 1, 10), np.float32)}, "bias has shape"),
        ({"bias": np.zeros((2, 1, 5), np.float32)}, "the bias has 5 keys"),
        ({"bias": np.zeros((2, 1, 0), np.float32)}, "bias"),
        ({"bias": np.zeros((2, 1, 10), np.int64)}, "bias has type int64; it must be bool"),
    ],
)
def test_wrong_options(cache, options, words):
    with pytest.raises(kvattn.ArgumentError, match=words):
        attend(cache, 0, Q, **options)


@pytest.mark.parametrize(
    ("batch", "words"),
    [
        (5, "sequence is 5"),
        (2**70, "too large"),
        ("0", "a sequence in batch is a str"),
        (0.0, "a sequence in batch is a float"),
        (torch.tensor([False]), "a sequence in batch is a bool"),
        (np.array([False]), "a sequence in batch is a bool"),
        ([False], "a sequence in batch is a bool"),
        (Request(torch.tensor(False)), "sequence is a bool"),
        ([], "queries are 2"),
        ([0, 1, 1], "2 rows of queries do not divide among 3"),
        (Request(0, causal="no"), "causal is a str"),
        (Request(0, selection=Selection([[[0], [1], [2], [3]]])), "for 2 queries"),
        (Request(0, bias=SHARED, weights=Weights(SHARED, range(4))), "memory of a request's bias"),
        (Request(0, 3), "queries are 2"),
        (Request(0, position="last"), "position is a str"),
        (Request(0, parents=[1, 0]), "parent"),
        (Request(0, selection=[[0], [0]]), "kvattn.Selection"),
        (Request(0, selection=Selection([[0], [99]])), "99"),
        (Request(0, selection=Selection([[0], [2**32]])), "exceeds int32"),
        (Request(0, weights=Weights(np.empty((1, 1, 10), np.float32), [0])), "weights.data"),
        (
            Request(0, weights=Weights(np.empty((2, 1, 20), np.float32)[..., ::2], [0])),
            "contiguous",
        ),
    ],
)
def test_wrong_batches(cache, batch, words):
    with pytest.raises(kvattn.ArgumentError, match=words):
        attend(cache, batch, Q)


@pytest.mark.parametrize(
    ("source", "words"),
    [
        (None, "cache is a NoneType"),
        (View(K), "either values"),
        (View(K, K[:5]), "must agree"),
        (View(K, K, lengths=[11]), "length"),
        (View(K, K, lengths=[]), "lengths"),
        (View(normal(1, 2, 16, 16), value_dim=8, lengths=[4], tables=[[1]]), "block table is 1"),
    ],
)
def test_wrong_sources(source, words):
    with pytest.raises(kvattn.ArgumentError, match=words):
        attend(source, 0, Q, scale=1)


def test_a_refused_batch_appends_nothing(cache):
    keys = normal(2, 2, 3, 16)
    values = keys.copy()
    values[1, 1, 2, 5] = np.nan
    with pytest.raises(kvattn.ArgumentError, match="values hold nan"):
        cache.append([0, 1], keys, values)
    assert (cache.length(0), cache.length(1)) == (10, 0)


def test_files_and_sizes(cache, tmp_path):
    with pytest.raises(OSError, match=r"missing\\xff"):
        kvattn.load_prompt(tmp_path / "missing\udcff", [cache])
    with pytest.raises((TypeError, ValueError)):
        kvattn.save_prompt(f"{tmp_path}/a\0b", [cache])
    assert not list(tmp_path.iterdir())
    with pytest.raises(kvattn.ArgumentError, match="a layer is a View"):
        kvattn.save_prompt(tmp_path / "a", [View(K, K)])
    with pytest.raises(kvattn.CapacityError):
        kvattn.DenseCache(heads=2**20, key_dim=2**10, capacity=2**40)
    with pytest.raises(kvattn.ArgumentError, match="holds 10"):
        cache.read(0, 0, 2**60)


def test_errors_are_pythons_kinds_and_can_be_pickled():
    assert issubclass(kvattn.ArgumentError, ValueError)
    for kind in (kvattn.ArgumentError, kvattn.CapacityError, kvattn.FileError):
        assert isinstance(pickle.loads(pickle.dumps(kind("text"))), kvattn.Error)


def test_parameters_are_read_without_gradients_and_outputs_tell_autograd(cache):
    sinks = torch.nn.Parameter(torch.zeros(4))
    out = torch.ones(2, 4, 16)
    loss = (out * sinks[:, None]).sum()
    with torch.no_grad():
        attend(cache, 0, Q, sinks=sinks, out=out)
    np.testing.assert_array_equal(out.numpy(), attend(cache, 0, Q, sinks=[0] * 4))
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_a_cache_is_not_pickled(cache):
    with pytest.raises(TypeError, match="save_prompt"):
        pickle.dumps(cache)
