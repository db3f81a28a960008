"""The installed package: its stubs, its docstrings, its public names, and the manual's code."""

import ast
import importlib.metadata
import inspect
import re
from pathlib import Path

import kvattn
import kvattn.torch
import kvattn.transformers
from kvattn import _core

MANUAL = Path(__file__).parents[2] / "docs" / "python.md"
TESTS = Path(__file__).parents[1]
CACHES = {"DenseCache", "PagedCache"}


def public(names):
    return {name for name in names if not name.startswith("_")}


def test_the_stubs_declare_and_describe_every_public_name():
    stubs = ast.parse(Path(kvattn.__file__).with_name("_core.pyi").read_text()).body
    classes = {node.name: node.body for node in stubs if isinstance(node, ast.ClassDef)}
    owners = [(getattr(_core, name), classes["_Cache"] + classes[name]) for name in CACHES]
    owners += [(getattr(_core, name), classes[name]) for name in public(classes) - CACHES]
    for owner, body in [(_core, stubs), *owners]:
        functions = {node.name: node for node in body if isinstance(node, ast.FunctionDef)}
        assert public(functions) == public(dir(owner)) - classes.keys()
        assert all(ast.get_docstring(functions[name]) for name in public(functions))


def members_and_arguments(thing):
    """Of a class, the members that it defines itself; of a function, its arguments."""
    if hasattr(thing, "__nb_signature__"):
        return set(re.findall(r"(\w+): ", thing.__nb_signature__[0][0]))
    if not isinstance(thing, type):
        return set(inspect.signature(thing).parameters) - {"self"} if callable(thing) else set()
    names = public(vars(thing))
    if issubclass(thing, _core._Cache):
        names |= public(dir(thing)) | members_and_arguments(thing.__init__)
    elif thing is kvattn.torch.route_sdpa:
        names |= members_and_arguments(thing.__init__)
    inherited = public(dir(thing.__base__))  # such as transformers' methods, which Cache overrides
    return names.union(*(members_and_arguments(getattr(thing, n, None)) for n in names - inherited))


def test_a_test_uses_every_public_name():
    files = [*TESTS.glob("promises/*.py"), *TESTS.glob("python/**/*.py")]
    words = set(re.findall(r"\w+", "".join(file.read_text() for file in files)))
    for module in (kvattn, kvattn.torch, kvattn.transformers):
        names = public(module.__all__)
        assert public(vars(module)) - {"torch", "transformers", "vllm"} == names
        for name in names:
            assert {name} | members_and_arguments(getattr(module, name)) <= words


def test_its_version_is_the_wheels():
    assert kvattn.__version__ == importlib.metadata.version("kvattn")


def test_the_manuals_code_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    blocks = re.findall(r"^```python\n(.*?)^```", MANUAL.read_text(), re.DOTALL | re.MULTILINE)
    assert blocks
    exec(compile("\n".join(blocks), MANUAL, "exec"), {})
