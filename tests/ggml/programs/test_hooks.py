"""How kvattn gets into a ggml that a program loads late, and when it stays out."""

import shutil

import pytest

from running import BUILD, DROP_IN, LIBRARY, PROGRAMS, assert_taken, kvattn_lines, run

PROGRAM = [BUILD / "test/kvattn-plain-program", "open", PROGRAMS / "llama/lib/libggml.so"]
DISGUISED = ["env", f"LD_PRELOAD={LIBRARY}:{BUILD}/test/tests/ggml/libstrange_ggml.so"]
OURS, STOCK = "right by kvattn\n", "right by ggml\n"


def test_without_it_ggml_computes():
    assert run(*PROGRAM).stdout == STOCK


@pytest.mark.parametrize("variable", ["LD_PRELOAD", "GGML_BACKEND_PATH"])
def test_a_variable_names_it(variable, tmp_path):
    done = run("env", f"{variable}={LIBRARY}", *PROGRAM, "search", tmp_path)
    assert done.stdout == OURS
    assert_taken(done.stderr)


def test_ggmls_reference_kernels_are_left_alone():
    assert run("env", f"LD_PRELOAD={LIBRARY}", *PROGRAM, "reference").stdout == STOCK


def test_an_exception_passes_through_and_the_graph_is_as_it_was():
    done = run("env", f"LD_PRELOAD={LIBRARY}", *PROGRAM, "throw")
    assert done.stdout == "caught, with the node as FLASH_ATTN_EXT\n" + OURS


@pytest.mark.parametrize("preloaded", [0, 1, 2])
def test_one_copy_works_and_its_trial_is_not_counted(preloaded, tmp_path):
    shutil.copy(DROP_IN, tmp_path)
    shutil.copy(DROP_IN, tmp_path / "libggml-cpu-kvattn (1).so")
    preload = ":".join(map(str, [LIBRARY, DROP_IN][:preloaded]))
    done = run(
        "env", f"LD_PRELOAD={preload}", "KVATTN_GGML_LOG=detail", *PROGRAM, "search", tmp_path
    )
    assert done.stdout == OURS
    assert kvattn_lines(done.stderr)[1:] == ["kvattn: took over 1 nodes in all, and left 0 to ggml"]


def test_the_disguise_alone_is_no_obstacle():
    assert run(*DISGUISED, *PROGRAM).stdout == OURS


@pytest.mark.parametrize(
    "change, reason",
    [
        ("types", "its types"),
        ("calls", "it calls its backends"),
        ("init", "its device makes backends"),
        ("compute", "its backends run graphs"),
        ("free", "its backends are freed"),
        ("custom", "a small graph gave a wrong answer"),
    ],
)
def test_a_ggml_that_fails_a_check_runs_as_stock(change, reason):
    done = run(*DISGUISED, f"STRANGE_GGML={change}", *PROGRAM)
    assert done.stdout == STOCK
    (line,) = kvattn_lines(done.stderr)
    assert line.startswith(f"kvattn: took over nothing: this ggml is not understood: {reason}")
