"""kvattn.torch.scaled_dot_product_attention does what torch's does."""

import math
import random
from unittest import mock

import pytest
import torch
from torch.autograd import forward_ad
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention as stock

import kvattn
from kvattn.torch import _sdpa_call
from kvattn.torch import scaled_dot_product_attention as ours
from sdpa_calls import kept_calls, qkv

TYPES = [torch.float32, torch.bfloat16, torch.float16]
kept = pytest.fixture(kept_calls)


def outcome(function, tensors, options):
    try:
        return function(*tensors, **options)
    except (RuntimeError, TypeError, IndexError, ValueError) as error:
        return type(error), str(error)


def layout(tensor):
    return [stride for stride, size in zip(tensor.stride(), tensor.shape, strict=True) if size > 1]


def assert_same(tensors, **options):
    got, right = (outcome(each, tensors, options) for each in (ours, stock))
    case = [getattr(each, "shape", each) for each in tensors], options
    if not isinstance(right, torch.Tensor):
        assert isinstance(got, tuple) and got == right, case
        return
    tolerance = {torch.bfloat16: 3e-2, torch.float16: 4e-3}.get(right.dtype, 1e-5)
    torch.testing.assert_close(
        got, right, atol=tolerance, rtol=tolerance, equal_nan=True, msg=lambda m: f"{m} {case}"
    )
    assert layout(got) == layout(right), case


def random_call(rng):
    """Mostly right, with each way of broadcasting, and sometimes wrong."""
    dtype = rng.choice(TYPES)
    leading = [rng.choice([1, 2, 4]) for _ in range(rng.choice([0, 1, 2, 2, 2, 3]))]
    queries, keys = rng.choice([1, 5, 70]), rng.choice([1, 5, 70, 130])
    dim = rng.choice([1, 7, 32])

    def tensor(*last, change):
        shape = [rng.choice([1, 1, 2]) if rng.random() < change else n for n in leading]
        shape = shape[rng.randint(0, len(shape)) if rng.random() < change else 0 :]
        shape += [rng.choice([0, 1, 3]) if rng.random() < 0.02 else n for n in last]
        order = list(range(len(shape)))
        if rng.random() < 0.5:
            count = len(shape) - (rng.random() < 0.8)
            order[:count] = rng.sample(order[:count], count)
        made = torch.randn([shape[axis] for axis in order]).to(dtype)
        return made.permute([order.index(axis) for axis in range(len(shape))])

    change = rng.choice([0, 0.3])
    tensors = [
        tensor(queries, dim, change=change),
        tensor(keys, dim, change=change),
        tensor(keys, rng.choice([dim, dim, 20]), change=change),
    ]
    if rng.random() < 0.5:
        mask = tensor(rng.choice([1, queries]), rng.choice([1, keys, keys]), change=0.5)
        hidden = mask.masked_fill(mask < 0, -math.inf)
        tensors.append(rng.choice([mask > 0, mask > 0, mask, hidden, mask.float(), mask.half()]))
    flags = {"is_causal": rng.random() < 0.25, "enable_gqa": rng.random() < 0.3}
    return tensors, flags | {"scale": rng.choice([None, None, 0.3, 1])}


def test_random_calls(kept):
    rng = random.Random(0)
    torch.manual_seed(0)
    for _ in range(1500):
        tensors, options = random_call(rng)
        assert_same(tensors, **options)
    assert len(kept) > 700


@pytest.mark.parametrize("dtype", TYPES)
@pytest.mark.parametrize("spread", [1, 4])
@pytest.mark.parametrize(
    ("queries", "keys", "dim"), [(1, 2000, 32), (197, 197, 64), (300, 1500, 32), (128, 128, 256)]
)
def test_it_is_as_accurate_as_torch(kept, dtype, spread, queries, keys, dim):
    torch.manual_seed(0)
    q, k, v = qkv(queries, keys, dtype, dim)
    q *= spread
    right = stock(q.double(), k.double(), v.double())
    our_error, their_error = ((each(q, k, v) - right).norm() for each in (ours, stock))
    # In float32, both have only the noise of their sums, whose order depends on the CPU.
    assert kept and our_error <= their_error * (1.2 if dtype == torch.float32 else 1)


@pytest.mark.parametrize("arithmetic", ["fast", "relaxed"])
def test_coarser_arithmetic_is_a_choice(kept, arithmetic):
    tensors = qkv(100, 600, torch.bfloat16)
    right = stock(*(each.double() for each in tensors))
    assert (ours(*tensors, arithmetic=arithmetic) - right).norm() < 0.02 * right.norm()
    assert kept == [arithmetic]
    with pytest.raises(kvattn.ArgumentError, match="arithmetic is 'quick'"):
        ours(*tensors, arithmetic="quick")


@pytest.mark.parametrize("dtype", TYPES)
def test_rows_that_see_nothing(kept, dtype):
    shown = torch.rand(2, 1, 70, 90) < 0.5
    shown[0, 0, 3] = shown[1] = False
    assert not ours(*qkv(dtype=dtype), shown)[1].any()
    for hidden in (-math.inf, torch.finfo(dtype).min):
        q, k, v = qkv(dtype=dtype)
        assert_same([q, k, v, torch.zeros(shown.shape, dtype=dtype).masked_fill(~shown, hidden)])
    assert len(kept) == 3


def test_hidden_tokens_may_hold_anything(kept):
    q, k, v = qkv()
    right = stock(q, k[:, :, :80], v[:, :, :80])
    k[:, :, 80:], v[:, :, 80:] = math.nan, math.inf
    torch.testing.assert_close(ours(q, k, v, torch.arange(90)[None] < 80), right)


def test_rows_of_a_mask_that_repeat_in_part(kept):
    mask = (torch.arange(200) < torch.tensor([150, 70]).view(2, 1, 1, 1)).repeat(1, 1, 70, 1)
    mask[0, 0, 5, 63] = mask[0, 0, 7, 149] = mask[1, 0, 9:11] = False
    for each in (mask, torch.randn(200).where(mask, -math.inf)):
        assert_same([*qkv(70, 200), each])
    assert len(kept) == 2


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_autocast(kept, dtype):
    q, k, v = qkv()
    with torch.autocast("cpu", dtype):
        for mask in (None, torch.randn(70, 90), torch.rand(70, 90) < 0.5):
            assert_same([q, k.bfloat16(), v, mask])
        assert_same([q.double(), k.double(), v.double()])
    assert len(kept) == 3


class Subclass(torch.Tensor):
    pass


@pytest.mark.parametrize(
    ("change", "options"),
    [
        (torch.Tensor.double, {}),
        (torch.Tensor.long, {}),
        (torch.Tensor.requires_grad_, {}),
        (torch.Tensor.numpy, {}),
        (torch._neg_view, {}),
        (lambda each: each.as_subclass(Subclass), {}),
        (lambda each: each[:, :, :0], {}),
        (lambda each: each[0, 0, 0], {}),
        (torch.clone, {"dropout_p": 1.0}),
        (torch.clone, {"scale": math.inf}),
        (torch.clone, {"scale": "1"}),
        (torch.clone, {"is_causal": 1}),
        (torch.clone, {"attn_mask": torch.ones(70, 90, dtype=torch.long)}),
        (torch.clone, {"attn_mask": torch.zeros(70, 90, requires_grad=True)}),
    ],
)
def test_what_torch_takes(kept, change, options):
    assert_same([change(each) for each in qkv()], **options)
    assert not kept


@pytest.mark.filterwarnings("ignore:.*nested tensors", "ignore:.*performance drop", "ignore:.*jit")
def test_other_tensors_transforms_and_backends_go_to_torch(kept):
    q, k, v = qkv()
    assert ours(q.to("meta"), k.to("meta"), v.to("meta")).is_meta
    nested = torch.nested.nested_tensor([q[0], k[0]])
    torch.testing.assert_close(ours(nested, nested, nested)[1], stock(k[0], k[0], k[0]))
    torch.testing.assert_close(torch.vmap(ours)(q, k, v), stock(q, k, v))
    with forward_ad.dual_level():
        dual = forward_ad.make_dual(q[0, 0], q[1, 1])
        tangents = [forward_ad.unpack_dual(each(dual, k[0, 0], v[0, 0])) for each in (ours, stock)]
        torch.testing.assert_close(*tangents)
    with sdpa_kernel(SDPBackend.MATH):
        assert_same([q, k, v])
    assert not kept


def test_parameters_need_no_gradient_under_no_grad(kept):
    with torch.no_grad():
        assert_same([torch.nn.Parameter(each) for each in qkv()])
    with torch.inference_mode():
        assert_same(qkv())
    assert len(kept) == 2


def test_only_calls_that_gain_are_kept(monkeypatch):
    def is_kept(queries, keys, dtype=torch.float32, **options):
        tensors = [torch.ones(1, 12, n, 64, dtype=dtype) for n in (queries, keys, keys)]
        with mock.patch.object(kvattn._core, "attend", wraps=kvattn._core.attend) as attend:
            assert_same(tensors, **options)
        return attend.called

    assert is_kept(128, 128) and is_kept(1, 5000)
    assert not is_kept(16, 16) and not is_kept(1, 128) and not is_kept(1, 5000, is_causal=True)
    monkeypatch.setattr(_sdpa_call, "_AMX_TYPES", [torch.bfloat16])
    assert is_kept(128, 128) and not is_kept(128, 128, torch.bfloat16)
