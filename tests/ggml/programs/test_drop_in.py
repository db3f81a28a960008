"""The file that is copied beside a llama.cpp which loads its backends."""

import platform
import shutil
import sys

import pytest

from official import completion, copy_official
from running import BUILD, DROP_IN, PRELOAD, PROGRAMS, assert_taken, kvattn_lines, run


@pytest.fixture
def folder(tmp_path):
    return copy_official(tmp_path / "llama 模型")


def plain_program(folder, *steps):
    program = [BUILD / "test/kvattn-plain-program", "open", folder / "libggml.so"]
    return ["env", f"LD_LIBRARY_PATH={folder}", *program, *steps]


@pytest.mark.parametrize("way", ["copied", "preloaded", "both"])
def test_the_text_is_stocks(folder, smollm, way):
    stock = run(*completion(folder, smollm))
    assert "Paris" in stock.stdout and not kvattn_lines(stock.stderr)
    if way != "preloaded":
        shutil.copy(DROP_IN, folder)
    ours = run("env" if way == "copied" else PRELOAD, *completion(folder, smollm))
    assert_taken(ours.stderr)
    assert ours.stdout == stock.stdout


def test_ggml_may_unload_it_and_load_it_again(folder):
    shutil.copy(DROP_IN, folder)
    done = run(*plain_program(folder, "search", folder, "unload", "search", folder))
    assert done.stdout == "right by kvattn\n"


def test_it_passes_over_files_that_ggml_would(folder):
    shutil.copy(DROP_IN, folder)
    (folder / "libggml-cpu-broken.so").write_text("not a library")
    (folder / "libggml-cpu-folder.so").mkdir()
    shutil.copy(folder / "libggml-rpc.so", folder / "libggml-cpu-unscored.so")
    assert run(*plain_program(folder, "search", folder)).stdout == "right by kvattn\n"


def test_it_loads_nothing_from_the_current_folder(folder, tmp_path, monkeypatch):
    shutil.copy(DROP_IN, tmp_path)
    monkeypatch.chdir(folder)
    done = run(*plain_program(folder, "search", tmp_path, "search", folder))
    assert done.stdout == "right by ggml\n"


@pytest.mark.skipif(platform.machine() != "x86_64", reason="it emulates x86 CPUs")
@pytest.mark.parametrize(
    "cpu, variant, lines",
    [
        ("Haswell", "haswell", []),
        (
            "Nehalem",
            "sse42",
            ["kvattn: took over nothing: kvattn has no vector kernels for this CPU"],
        ),
    ],
)
def test_it_loads_the_cpus_own_build_of_ggml(tmp_path, cpu, variant, lines):
    """ollama has a build for each CPU."""
    variants = shutil.copytree(BUILD / "ggml/lib/ollama", tmp_path / "variants", symlinks=True)
    program = """if True:
        import ctypes, sys
        ours, real = map(ctypes.CDLL, sys.argv[1:])
        ours.ggml_backend_init.restype = real.ggml_backend_init.restype = ctypes.c_void_p
        assert ours.ggml_backend_score() > real.ggml_backend_score() > 0
        assert ours.ggml_backend_init() == real.ggml_backend_init()
    """
    command = ["env", f"LD_LIBRARY_PATH={variants}:{PROGRAMS}/llama/lib"]
    command += ["qemu-x86_64", "-cpu", cpu, sys.executable, "-c", program]
    done = run(*command, shutil.copy(DROP_IN, variants), variants / f"libggml-cpu-{variant}.so")
    assert kvattn_lines(done.stderr) == lines
