"""kvattn's calls as custom operators, which torch can trace and differentiate.

Both operators take a call as `_calls.pack` makes it. They change no tensor: `outs` gives only the
shapes and types of their results. `kvattn::call_with_cache` has a side effect, so torch keeps each
such call, in its order.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import fields, is_dataclass
from functools import partial
from typing import Any, NoReturn, TypeAlias

import torch
from torch._higher_order_ops import effects
from torch.autograd import forward_ad

from .. import _derivatives
from .._arguments import PagedView, View
from .._calls import Arguments, pack, run_unwatched, unpack
from .._errors import ArgumentError
from .._tensors import has_tracing_mode

_Tensors = list[torch.Tensor]
_Sizes = Sequence[int | torch.SymInt]
_Operator: TypeAlias = "torch._ops.OpOverload[..., _Tensors]"

_ATTENTION = ("attend", "append_and_attend", "merge")
_READING = ("attend", "merge", "read", "_read_seen")  # the other calls change a cache


@torch.compiler.disable  # type: ignore[untyped-decorator]
def run(name: str, arguments: Arguments, is_traced: bool) -> object:
    """What the extension module does with a call that torch must see."""
    has_tensors = any(True for _ in _torch_tensors(arguments))
    if not has_tensors and (name in _READING or not is_traced):
        return run_unwatched(name, arguments)
    given_outs = pack(name, arguments).outs
    out, wants_lse = arguments.get("out"), arguments.get("return_lse")
    if name in _ATTENTION:
        arguments = arguments | _results_of(name, arguments)
    results = _evaluate(name, arguments)
    for tensor in given_outs:
        tensor.copy_(results[tensor])
    if name not in _ATTENTION:
        return out
    if out is None:
        out = results[arguments["out"]]
    return (out, results[arguments["lse"]]) if wants_lse else out


def _torch_tensors(value: object) -> Iterator[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        yield value
    elif is_dataclass(value):
        yield from _torch_tensors([getattr(value, each.name) for each in fields(value)])
    elif isinstance(value, dict | list | tuple):
        for each in value.values() if isinstance(value, dict) else value:
            yield from _torch_tensors(each)


def _results_of(name: str, arguments: Arguments) -> Arguments:
    """The tensors that stand for a call's outputs and lse."""
    model = out = arguments["out"]
    if out is None and name == "merge":
        model = next(iter(arguments["parts"]), [None])[0]
    elif out is None:
        model = arguments["queries"]
    if not isinstance(model, torch.Tensor) or model.dim() == 0:
        raise ArgumentError(
            f"kvattn: the results of {name} would be a {type(model).__name__}; torch can trace or "
            "differentiate only tensors of its own, with 3 or 4 axes"
        )
    if out is None:
        dim = model.shape[-1] if name == "merge" else _value_dim(arguments["cache"])
        out = model.new_empty(*model.shape[:-1], dim)
    lse = out.new_empty(out.shape[:-1], dtype=torch.float32)
    return {"out": out, "lse": lse, "return_lse": True}


def _value_dim(source: object) -> Any:  # noqa: ANN401
    """Any number will do for a source that the call is going to refuse."""
    if isinstance(source, View) and (shape := getattr(source.values, "shape", None)):
        return shape[-1]
    if isinstance(source, PagedView) and source.value_dim is None:
        return source.key_dim
    return getattr(source, "value_dim", None) or 0


def _evaluate(
    name: str, arguments: Arguments, is_constant: bool = False
) -> dict[torch.Tensor, torch.Tensor]:
    """Runs a call as an operator, and returns what it would write to each of its tensors."""
    call = pack(name, arguments)
    operator = torch.ops.kvattn.call_with_cache if call.uses_cache else torch.ops.kvattn.call
    inputs = _detached(call.inputs) if is_constant else call.inputs
    results = operator(call.text, inputs, _detached(call.outs), call.sizes)
    return dict(zip(call.outs, results, strict=True))


def _detached(tensors: _Tensors) -> _Tensors:
    return [tensor.detach() for tensor in tensors]


def _blank_results(text: str, inputs: _Tensors, outs: _Tensors, sizes: _Sizes = ()) -> _Tensors:
    return [out.new_empty(out.shape) for out in outs]


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _compute(text: str, inputs: _Tensors, outs: _Tensors, sizes: _Sizes = ()) -> _Tensors:
    results = _blank_results(text, inputs, outs)
    name, arguments = unpack(text, inputs, results, sizes)
    lse = arguments.pop("lse", None)
    if name == "_read_seen":
        _derivatives.read_seen(**arguments)
    else:
        returned: Any = run_unwatched(name, arguments)
        if lse is not None:
            lse.copy_(returned[1])
    return results


def varies(tensor: torch.Tensor) -> bool:
    if tensor.requires_grad and torch.is_grad_enabled():
        return True
    return forward_ad.unpack_dual(tensor).tangent is not None  # type: ignore[no-untyped-call]


def is_exporting() -> bool:
    return getattr(torch.compiler, "is_exporting", bool)()  # from torch 2.7 on


class _Exported(torch.autograd.Function):
    """torch.export records the operator alone. Its derivatives are found when the graph runs."""

    @staticmethod
    def forward(_: object, call: Callable[[], _Tensors], *inputs: torch.Tensor) -> object:
        return tuple(call())

    @staticmethod
    def backward(_: object, *gradients: torch.Tensor) -> NoReturn:
        raise ArgumentError("kvattn: torch.export cannot record a backward pass through attention")


def _differentiate(
    operator: _Operator, text: str, inputs: _Tensors, outs: _Tensors, sizes: _Sizes = ()
) -> _Tensors:
    if not any(map(varies, inputs)):
        with torch._C._AutoDispatchBelowAutograd():
            return operator(text, inputs, outs, sizes)
    name, arguments = unpack(text, inputs, outs, sizes)
    for stored in ("keys", "values", "source"):
        if any(map(varies, _torch_tensors(arguments.get(stored)))):
            raise ArgumentError(
                f"kvattn: {stored} requires gradients, which a cache cannot keep; detach it, use "
                "torch.no_grad(), or attend over a View"
            )
    if isinstance(share := arguments.get("sample_below"), torch.Tensor) or share:
        raise ArgumentError(
            "kvattn: an input requires gradients, which sampled values do not have; leave out "
            "sample_below, or use torch.no_grad()"
        )
    if is_exporting() and has_tracing_mode():
        return list(_Exported.apply(lambda: operator(text, inputs, outs, sizes), *inputs))
    results = operator(text, _detached(inputs), outs, sizes)
    name, arguments = unpack(text, inputs, results, sizes)
    if name == "merge":
        changes = _derivatives.of_merge(arguments)
    elif name in _ATTENTION:
        changes = _derivatives.of_attention(arguments, partial(_evaluate, is_constant=True))
    else:
        return results
    return [each + changes[each].to(each.dtype) if each in changes else each for each in results]


def _map(
    operator: _Operator,
    info: Any,  # noqa: ANN401
    axes: Sequence[Sequence[int | None]],
    text: str,
    inputs: _Tensors,
    outs: _Tensors,
    sizes: _Sizes = (),
) -> tuple[_Tensors, list[int]]:
    """The rule for torch.vmap: a call for each item."""
    name, _ = unpack(text, inputs, outs, sizes)
    if name not in _READING:
        raise ArgumentError(f"kvattn: {name} changes a cache, so torch.vmap cannot map it")

    def item(i: int, tensors: _Tensors, along: Sequence[int | None]) -> _Tensors:
        pairs = zip(tensors, along, strict=True)
        return [tensor if axis is None else tensor.select(axis, i) for tensor, axis in pairs]

    items = [
        operator(text, item(i, inputs, axes[1]), item(i, outs, axes[2]), sizes)
        for i in range(info.batch_size)
    ]
    return [torch.stack(each) for each in zip(*items, strict=True)], [0] * len(outs)


def _define(name: str, alias_analysis: str) -> _Operator:
    schema = "(str call, Tensor[] inputs, Tensor[] outs, SymInt[] sizes=[]) -> Tensor[]"
    library.define(name + schema, alias_analysis)
    operator: _Operator = getattr(torch.ops.kvattn, name).default
    library.impl(name, _compute, "CompositeExplicitAutograd")
    library.impl(name, partial(_differentiate, operator), "Autograd")
    torch.library.register_fake(operator, _blank_results, lib=library)
    torch.library.register_vmap(operator, partial(_map, operator), lib=library)
    return operator


library: Any = torch.library.Library("kvattn", "DEF")  # type: ignore[no-untyped-call]
_define("call", "FROM_SCHEMA")
# TorchScript, fx and the compiler must each be told of the side effect.
_with_cache = _define("call_with_cache", "CONSERVATIVE")
torch.fx.node.has_side_effect(_with_cache)
effects._register_effectful_op(_with_cache, effects._EffectType.ORDERED)
