"""Derivatives in both modes, against those of attention written out in float64."""

import pytest
import torch
from torch.autograd import forward_ad

import kvattn
from kvattn import Request, Selection, View, Weights, attend

pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit.*")

KEY = torch.arange(20)
DISTANCE = torch.arange(17, 20)[:, None, None] - KEY
CAUSAL = DISTANCE >= 0


def random(*shapes):
    torch.manual_seed(0)
    return [torch.randn(shape) for shape in shapes]


Q, K, V = random((3, 4, 16), (20, 2, 16), (20, 2, 8))


def written_out(q, k, v, mask=CAUSAL, scale=0.25, cap=None, bias=0, sinks=None):
    """The outputs, the lse and the weights."""
    q, k, v = q.double(), k.double().repeat_interleave(2, 1), v.double().repeat_interleave(2, 1)
    scores = torch.einsum("qhd,khd->qhk", q, k) * scale
    scores = bias + (scores if cap is None else cap * torch.tanh(scores / cap))
    terms = scores.exp() * mask
    total = terms.sum(-1) + (0 if sinks is None else sinks.exp())
    weights = terms / total[..., None]
    return torch.einsum("qhk,khd->qhd", weights, v), total.log(), weights


def assert_same_derivatives(ours, right, *tensors):
    """The results; gradients of two orders; and tangents, by dual tensors and by torch.func."""

    def derivatives(function):
        def flat(*arguments):
            return torch.cat([each.flatten().float() for each in function(*arguments)])

        leaves = [tensor.clone().requires_grad_() for tensor in tensors]
        result = flat(*leaves)
        first = torch.autograd.grad(result.sin().sum(), leaves, create_graph=True)
        second = torch.autograd.grad(sum(each.sin().sum() for each in first), leaves)
        tangents = tuple(tensor.cos() for tensor in tensors)
        with torch.no_grad(), forward_ad.dual_level():
            dual = flat(*map(forward_ad.make_dual, tensors, tangents))
            tangent = forward_ad.unpack_dual(dual).tangent
        return result, first, second, tangent, torch.func.jvp(flat, tensors, tangents)

    torch.testing.assert_close(derivatives(ours), derivatives(right), atol=2e-3, rtol=1e-3)


@pytest.mark.parametrize(
    ("options", "fields", "mask"),
    [
        ({}, {}, CAUSAL),
        ({"window": 4, "keep_first": 2}, {}, CAUSAL & ((DISTANCE < 4) | (KEY < 2))),
        ({"causal": False, "lookahead": 1}, {"first_key": 5}, (DISTANCE >= -1) & (KEY >= 5)),
        ({"bias": DISTANCE % 3 == 0}, {}, CAUSAL & (DISTANCE % 3 == 0)),
        ({}, {"parents": [-1] * 3}, (DISTANCE == 0) | (KEY < 17)),
        ({}, {"selection": Selection([[1, -1]] * 3, block=4)}, KEY // 4 == 1),
    ],
)
def test_hidden_keys(options, fields, mask):
    assert_same_derivatives(
        lambda q, k, v: attend(View(k, v), Request(**fields), q, return_lse=True, **options),
        lambda q, k, v: written_out(q, k, v, mask)[:2],
        *(Q, K, V),
    )


def test_everything_that_changes_scores():
    depth = torch.tensor([*range(18), 18, 18])
    distance = (depth[17:, None, None] - depth).abs()
    mask = (DISTANCE == 0) | (KEY < 18)

    def ours(q, bias, sinks, slopes, scale, cap):
        weights = Weights(torch.empty(3, 2, 22), [3, 1])
        request = Request(bias=bias, bias_first_key=15, weights=weights, parents=[-1, 0, 0])
        options = {"sinks": sinks, "alibi_slopes": slopes, "scale": scale, "softcap": cap}
        return *attend(View(K, V), request, q, return_lse=True, **options), weights.out[..., :20]

    def right(q, bias, sinks, slopes, scale, cap):
        added = torch.nn.functional.pad(bias, (15, -1)) - slopes[:, None] * distance
        out, lse, weights = written_out(q, K, V, mask, scale, cap, added, sinks)
        return out, lse, weights[:, [3, 1]]

    numbers = torch.tensor([0.1, 0.2, 0.3, 0.4]), torch.tensor(0.3), torch.tensor(2.0)
    assert_same_derivatives(ours, right, Q, *random((3, 1, 6), (4,)), *numbers)


def test_a_batch_in_pages_with_rubbish_past_its_end():
    def ours(q, pool, bias):
        spoilt = torch.cat([pool, torch.full_like(pool[:1], torch.nan)])
        view = View(spoilt, value_dim=8, lengths=[20, 20], tables=[[2, 0, 3], [1, 2, -1]])
        out = torch.empty(2, 3, 4, 8)
        attend(view, iter([1, 0]), q, scale=0.25, bias=bias, out=out.transpose(1, 2))
        return [out]

    def right(q, pool, bias):
        for i, pages in enumerate([[1, 2], [2, 0]]):
            k = pool[pages].transpose(1, 2).flatten(0, 1)[:20]
            rows, added = q[i].transpose(0, 1), bias[0].transpose(0, 1)
            yield written_out(rows, k, k[..., :8], bias=added)[0]

    assert_same_derivatives(ours, right, *random((2, 4, 3, 16), (3, 2, 16, 16), (1, 4, 3, 20)))


def test_ragged_requests_and_merging():
    def ours(q, k, v, bias):
        def part(**keys):
            batch = [Request(0, 1, position=17, **keys), Request(0, **keys)]
            return attend(View(k, v), batch, q, bias=bias, return_lse=True)

        parts = [part(end_key=7), part(first_key=7, end_key=19), part(first_key=19)]
        return kvattn.merge(iter(parts), return_lse=True)

    def right(q, k, v, bias):
        return written_out(q, k, v, bias=bias)[:2]

    assert_same_derivatives(ours, right, Q, K, V, *random((3, 4, 20)))


def test_queries_over_a_cache_that_has_freed_tokens():
    cache = kvattn.PagedCache(
        "kv_cache_precision=f32", heads=2, key_dim=16, pages=9, page_size=16, window=8, keep_first=2
    )
    cache.create(5)
    k, v = random((100, 2, 16), (100, 2, 16))
    for part in (slice(97), slice(97, 100)):
        cache.append(5, k[part], v[part])
    distance = torch.arange(97, 100)[:, None, None] - torch.arange(100)
    mask = (distance >= 0) & ((distance < 8) | (torch.arange(100) < 2))
    assert_same_derivatives(
        lambda q: [attend(cache, 5, q)], lambda q: written_out(q, k, v, mask)[:1], Q
    )


def test_the_queries_of_a_step():
    cache = kvattn.DenseCache(
        "kv_cache_precision=f32", heads=2, key_dim=16, value_dim=8, capacity=20
    )
    cache.append(0, K[:17], V[:17])

    def ours(q):
        cache.truncate(0, 17)
        return [kvattn.append_and_attend(cache, 0, K[17:], V[17:], q)]

    assert_same_derivatives(ours, lambda q: written_out(q, K, V)[:1], Q)


def test_the_transforms_of_torch_func():
    def ours(q):
        return attend(View(K, V), 0, q).square().sum()

    def right(q):
        return written_out(q, K, V)[0].square().sum().float()

    batch = torch.stack([Q, -Q])
    for transform, x in [
        (torch.func.hessian, Q),
        (lambda f: torch.vmap(torch.func.grad(f)), batch),
    ]:
        torch.testing.assert_close(transform(ours)(x), transform(right)(x), atol=1e-4, rtol=1e-3)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(("queries", "keys"), [(3, 20), (3, 1), (3, 0), (0, 20)])
def test_results_keep_their_bits_and_blind_queries_get_no_gradient(dtype, queries, keys):
    q, k, v = (x.to(dtype).clone() for x in (Q[:queries], K[:keys], V[:keys]))
    last = Request(position=keys - queries)
    right = attend(View(k, v), last, q)
    out = attend(View(k, v), last, q.requires_grad_())
    assert torch.equal(out, right)
    out.sum().backward()
    assert q.grad.isfinite().all() and not q.grad[: max(queries - keys, 0)].any()


def test_a_cache_refuses_keys_with_derivatives():
    cache = kvattn.DenseCache(heads=2, key_dim=16, value_dim=8, capacity=20)
    for store in (
        lambda k: cache.append(0, k, V),
        lambda k: kvattn.append_and_attend(cache, 0, k, V, K.detach()),
        lambda k: kvattn.copy_sequence(View(k, V), 0, cache, 0),
    ):
        with pytest.raises(kvattn.ArgumentError, match="requires gradients"):
            store(K.clone().requires_grad_())
        with forward_ad.dual_level(), pytest.raises(kvattn.ArgumentError, match="requires gradi"):
            store(forward_ad.make_dual(K, K))
    assert cache.length(0) == 0
    with forward_ad.dual_level():
        cache.append(0, K, V)
    assert cache.length(0) == 20


def test_numpy_results_cannot_have_gradients():
    with pytest.raises(kvattn.ArgumentError, match="would be a ndarray"):
        attend(View(K.clone().requires_grad_(), V), 0, Q.numpy())
