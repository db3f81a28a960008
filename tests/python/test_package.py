"""The installed package: its stubs, its docstrings, and the manual's code."""

import ast
import importlib.metadata
import re
from pathlib import Path

import kvattn
from kvattn import _core

MANUAL = Path(__file__).parents[2] / "docs" / "python.md"


def declared(body):
    """Each function's argument names, with `**options` spelled out."""
    options = next((node.body for node in body if getattr(node, "name", "") == "_Options"), [])
    for node in body:
        if isinstance(node, ast.FunctionDef):
            names = {each.arg for each in node.args.args + node.args.kwonlyargs}
            yield node.name, names | {each.target.id for each in options if node.args.kwarg}


def test_the_stubs_match_the_module():
    stubs = ast.parse(Path(kvattn.__file__).with_name("_core.pyi").read_text()).body
    classes = {node.name: node.body for node in stubs if isinstance(node, ast.ClassDef)}
    owners = [(_core, stubs)]
    owners += [
        (getattr(_core, name), classes["_Cache"] + classes[name])
        for name in ("DenseCache", "PagedCache")
    ]
    for owner, body in owners:
        functions = dict(declared(body))
        public = {name for name in dir(owner) if not name.startswith("_")} - classes.keys()
        assert public == {name for name in functions if not name.startswith("_")}
        for name in public | (functions.keys() & {"__init__"}):
            member = getattr(owner, name)
            if isinstance(member, property):
                assert member.__doc__
                continue
            signature, doc, _ = member.__nb_signature__[0]
            assert doc or name == "__init__"
            assert set(re.findall(r"(\w+): ", signature)) == functions[name] - {"self"}, name


def test_its_version_is_the_wheels():
    assert kvattn.__version__ == importlib.metadata.version("kvattn")


def test_the_manuals_code_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    blocks = re.findall(r"^```python\n(.*?)^```", MANUAL.read_text(), re.DOTALL | re.MULTILINE)
    assert blocks
    exec(compile("\n".join(blocks), MANUAL, "exec"), {})
