"""One build of the library, with each release of ggml at hand."""

import sys
import sysconfig
from pathlib import Path

import pytest

from models import NARROW, write_random_model
from running import BUILD, PRELOAD, PROGRAMS, assert_taken, kvattn_lines, run
from side import Settings, Setup, exact_logits, logit_error

PYTHONS_GGML = Path(sysconfig.get_path("platlib")) / "llama_cpp/lib"


@pytest.mark.parametrize("folder", [PROGRAMS / "whisper/lib", PYTHONS_GGML], ids=["older", "newer"])
def test_each_kind_of_node(folder, tmp_path):
    for library in ("libggml-base.so", "libggml-cpu.so"):  # under the names that the tests ask for
        (tmp_path / f"{library}.0").symlink_to(folder / library)
    other = ["env", f"LD_LIBRARY_PATH={tmp_path}:{folder}"]
    tests = BUILD / "test/kvattn-tests-preload"
    assert f"{tmp_path}/libggml-cpu" in run(*other, "ldd", tests).stdout
    assert kvattn_lines(run(PRELOAD, *other, tests).stderr)


def test_llama_cpp_python_gives_stocks_text(smollm):
    program = """if True:
        import sys, llama_cpp
        model = llama_cpp.Llama(sys.argv[1], flash_attn=True, verbose=False, n_threads=2)
        print(model("The capital of France is", max_tokens=8, temperature=0)["choices"][0]["text"])
    """
    command = [sys.executable, "-c", program, smollm]
    ours = run(PRELOAD, *command)
    assert_taken(ours.stderr)
    assert "Paris" in ours.stdout
    assert ours.stdout == run(*command).stdout


def test_the_logits_are_as_near_to_exact_as_stocks(tmp_path, capfd):
    setup = Setup(PRELOAD, write_random_model(NARROW, tmp_path), room=1024)
    exact = exact_logits(setup, 768)
    for cache in ("f16", "q8_0", "q4_0"):
        ours = logit_error(setup, Settings(cache, cache, preloaded=True), exact, 768)
        assert_taken(capfd.readouterr().err)
        assert ours <= 1.3 * logit_error(setup, Settings(cache, cache), exact, 768)
