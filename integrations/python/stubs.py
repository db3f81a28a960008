"""Writes the type stub of the extension module. The build runs it: stubs.py MODULE STUB.

Names, defaults and docstrings come from the module. It takes most arguments as any object, so
that it can refuse a wrong one by name; the tables here give those their types.
"""

import ast
import importlib.util
import inspect
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from textwrap import indent
from types import ModuleType, WrapperDescriptorType
from typing import Any

HEAD = """\
import builtins
import collections.abc
import os
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Literal, Self, SupportsIndex, TypeVar, final, overload

import numpy as np
from numpy.typing import NDArray

from ._arguments import *
from ._arguments import Integers
from ._config import CacheConfig
from ._tensors import Tensor

__version__: str

_T = TypeVar("_T", bound=Tensor)
_R = TypeVar("_R")
_Floats = NDArray[np.float32]
_Source = _Cache | View | PagedView
"""

# An argument's type, by its name or by `function.name`. One whose default is None takes that too.
ARGUMENTS = {
    "alibi_slopes sinks": "Sequence[float] | Tensor",
    "arithmetic": "Literal['fast', 'exact', 'relaxed']",
    "batch": "SupportsIndex | Request | Iterable[SupportsIndex | Request] | Batch",
    "bias head_weights keys out queries": "Tensor",
    "causal relu unfinished": "bool",
    "config defaults _config_text.arg": "CacheConfig | str | None",
    "ids": "Integers | Sequence[Integers]",
    "layers": "Iterable[LayerSpec]",
    "mark": "TokenMark",
    "marks": "Iterable[TokenMark]",
    "match parents positions prompt sequences tokens": "Integers",
    "path": "str | builtins.bytes | os.PathLike[str] | os.PathLike[builtins.bytes]",
    "sample_below scale softcap": "float",
    "selection": "Selection",
    "cache source": "_Source",
    "values attend.keys attend_with.keys": "Tensor | None",
    "view": "View | PagedView",
    "append_and_attend.cache": "_Cache",
    "load_prompt.layers save_prompt.layers": "Iterable[_Cache] | ModelCache",
    "merge.parts": "Iterable[tuple[_T, Tensor]]",
    "score_keys.source select_keys.source": "_Source | StepIndex",
    "_call_unwatched.arg0": "Callable[..., _R]",
    "_call_unwatched.arg1": "dict[str, Any]",
    "_checksum.arg": "Iterable[Tensor]",
}

# What a function returns. Each of several forms is an overload, which also narrows some arguments.
Form = tuple[str, dict[str, str]]
PLAIN, WITH_LSE = {"return_lse": "Literal[False]"}, {"return_lse": "Literal[True]"}
NEW, GIVEN = {"out": "None", "queries": "_T"}, {"out": "_T"}
FORMS: dict[str, list[Form]] = {
    "append_and_attend attend attend_with": [
        ("_T", NEW | PLAIN),
        ("_T", GIVEN | PLAIN),
        ("tuple[_T, Any]", NEW | WITH_LSE),
        ("tuple[_T, Any]", GIVEN | WITH_LSE),
        ("Any", {}),
    ],
    "merge": [
        ("_T", {"out": "_T | None"} | PLAIN),
        ("tuple[_T, Any]", {"out": "_T | None"} | WITH_LSE),
    ],
    "read": [("tuple[_Floats, _Floats]", NEW), ("tuple[_T, _T]", {"out": "tuple[_T, _T]"})],
    "read_index": [("_Floats", NEW), ("_T", GIVEN)],
    "score_keys": [("_T", GIVEN), ("Any", {"out": "None"})],
    "_Cache.config": [("CacheConfig", {})],
    "LayerSpec.config": [("CacheConfig | None", {})],
    "__enter__ clone": [("Self", {})],
    "_call_unwatched": [("_R", {})],
    "load_prompt": [("PromptInfo", {})],
    "page_bytes": [("PageBytes", {})],
    "paged_view": [("PagedView", {})],
    "select_keys": [("Selection", {})],
    "state": [("NDArray[np.uint8]", {})],
}
SHOWN_SPECIALS = ("__init__", "__contains__", "__enter__", "__exit__")

_types = {name: kind for names, kind in ARGUMENTS.items() for name in names.split()}
_forms = {name: forms for names, forms in FORMS.items() for name in names.split()}


def parse(name: str, native: Any) -> ast.FunctionDef:  # noqa: ANN401
    """A function as the module describes it."""
    ((text, doc, defaults),) = native.__nb_signature__
    text = re.sub(r"\\(\d+)", lambda found: repr(defaults[int(found[1])]), text)
    text = re.sub(r"numpy\.ndarray\[.*\]", "object", text.replace("*args", "*error: object"))
    text = re.sub(r"\bkvattn\.(_core\.)?", "", text[text.index("(") :])
    (function,) = ast.parse(f"def {name}{text}: {repr(doc) if doc else '...'}").body
    assert isinstance(function, ast.FunctionDef)
    return function


def retype(function: ast.FunctionDef, form: Form) -> None:
    result, narrowed = form
    given = function.args
    positional = given.posonlyargs + given.args
    defaults = [None] * (len(positional) - len(given.defaults)) + given.defaults + given.kw_defaults
    for argument, default in zip(positional + given.kwonlyargs, defaults, strict=True):
        name, own = argument.arg, f"{function.name}.{argument.arg}"
        kind = ast.unparse(argument.annotation) if argument.annotation else ""
        if name in narrowed:
            kind = narrowed[name]
            if kind in ("_T", "tuple[_T, _T]", "Literal[True]") and argument in given.kwonlyargs:
                given.kw_defaults[given.kwonlyargs.index(argument)] = None  # it must be given
        elif own in _types or re.search("object|Iterable", kind) or name in ("arithmetic", "path"):
            kind = _types.get(own) or _types[name]
            if default and ast.unparse(default) == "None" and not kind.endswith("None"):
                kind += " | None"
        argument.annotation = ast.Name(kind) if kind else None
    if result:
        function.returns = ast.Name(result)
    assert function.returns and "object" not in ast.unparse(function.returns), function.name


def declarations(owner: str, name: str, member: object) -> Iterator[str]:
    decorator = ""
    if isinstance(member, property):
        decorator, member = "@property\n", member.fget
        if inspect.isfunction(member):  # from `plain_property`
            member = inspect.getclosurevars(member).nonlocals["getter"]
    elif owner and type(member).__name__ == "nb_func":
        decorator = "@staticmethod\n"
    forms = _forms.get(f"{owner}.{name}") or _forms.get(name, [("", {})])
    for form in forms:
        function = parse(name, member)
        retype(function, form)
        yield ("@overload\n" if len(forms) > 1 else decorator) + ast.unparse(function)


def members(kind: type) -> dict[str, str]:
    return {
        name: "\n".join(declarations(kind.__name__, name, getattr(kind, name)))
        for name, member in vars(kind).items()
        if (not name.startswith("__") or name in SHOWN_SPECIALS)
        and not isinstance(member, WrapperDescriptorType)  # the `__init__` that only refuses
    }


def describe_class(kind: type) -> str:
    """What all its subclasses have is shown as its own."""
    found = members(kind)
    subclasses: list[type] = kind.__subclasses__()
    if subclasses:
        first, *others = map(members, subclasses)
        found |= {n: text for n, text in first.items() if all(o.get(n) == text for o in others)}
    body = "\n".join([repr(kind.__doc__ or ""), *found.values()])
    bases = ", ".join(base.__name__ for base in kind.__bases__)
    head = f"class {kind.__name__}({bases}):\n" + indent(body, "    ")
    return head if subclasses else "@final\n" + head


def load(module: Path) -> ModuleType:
    """Imports the package from its source, with the extension module from the build."""
    source = Path(__file__).with_name("kvattn")
    spec = importlib.util.spec_from_file_location(
        "kvattn",
        source / "__init__.py",
        submodule_search_locations=[str(module.parent), str(source)],
    )
    assert spec is not None and spec.loader is not None
    package = sys.modules["kvattn"] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(package)
    return sys.modules["kvattn._core"]


def main(module: Path, stub: Path) -> None:
    parts = [HEAD]
    for name, member in vars(load(module)).items():
        if isinstance(member, type):
            parts.append(describe_class(member))
        elif not name.startswith("__"):
            parts += declarations("", name, member)
    stub.write_text("\n\n".join(parts) + "\n", encoding="utf-8")


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
