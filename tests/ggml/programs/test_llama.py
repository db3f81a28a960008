"""conda-forge's llama.cpp programs."""

import re

import pytest

from running import PRELOAD, PROGRAMS, TEXT, assert_taken, kvattn_lines, run

BIN = PROGRAMS / "llama/bin"


def perplexity(done):
    return float(re.search(r"Final estimate: PPL = ([\d.]+)", done.stdout + done.stderr)[1])


@pytest.mark.parametrize("cache, most", [("f16", 1.005), ("q8_0", 1.005), ("q4_0", 1.01)])
def test_perplexity(smollm, cache, most):
    command = [BIN / "llama-perplexity", "-m", smollm, "-f", TEXT, "-c", 256, "--chunks", 8]
    command += ["-fa", "on", "-ctk", cache, "-ctv", cache]
    ours = run(PRELOAD, *command)
    assert_taken(ours.stderr)
    stock = perplexity(run(*command))
    print(f"{cache}: stock {stock}, kvattn {perplexity(ours)}")
    assert stock < 100  # the model was converted rightly
    assert perplexity(ours) <= most * stock


@pytest.mark.parametrize(
    "flags, advice", [(["-fa", "off"], "pass -fa on"), (["-ctk", "q5_1"], "pass -ctk")]
)
def test_what_is_left_to_ggml_gives_stocks_text_and_advice(smollm, flags, advice):
    command = [BIN / "llama-completion", "-m", smollm, "-p", "Once upon a time", "-n", 8, "-c", 256]
    command += ["--temp", 0, "-no-cnv", *flags]
    ours = run(PRELOAD, *command)
    (line,) = kvattn_lines(ours.stderr)
    assert "took over nothing" in line and advice in line
    assert ours.stdout == run(*command).stdout
