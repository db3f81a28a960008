"""conda-forge's llama.cpp programs."""

import re

import pytest

from answers import TEXT
from running import PRELOAD, PROGRAMS, assert_taken, kvattn_lines, run

BIN = PROGRAMS / "llama/bin"


def perplexity(done):
    return float(re.search(r"Final estimate: PPL = ([\d.]+)", done.stdout + done.stderr)[1])


def divergence(done):
    return float(re.search(r"Mean +KLD: +([-\d.]+)", done.stdout + done.stderr)[1])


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


def test_exact_tokens_leave_q4_0_a_tenth_of_stocks_divergence(smollm, tmp_path):
    command = [BIN / "llama-perplexity", "-m", smollm, "-f", TEXT, "-c", 768, "-ub", 128]
    command += ["-b", 768, "--chunks", 1, "--kl-divergence-base", tmp_path / "logits"]
    run(*command, "-fa", "off", "-ctk", "f32", "-ctv", "f32")
    command += ["--kl-divergence", "-fa", "on", "-ctk", "q4_0", "-ctv", "q4_0"]
    stock = divergence(run(*command))
    ours = run(PRELOAD, *command)
    assert_taken(ours.stderr)
    without = divergence(run("env", "KVATTN_GGML_EXACT=off", PRELOAD, *command))
    print(f"stock {stock}, kvattn {divergence(ours)}, and without exact tokens {without}")
    assert divergence(ours) <= stock / 10
    assert without == pytest.approx(stock, rel=0.25)


def test_without_flash_attention_it_gives_stocks_text_and_advice(smollm):
    command = [BIN / "llama-completion", "-m", smollm, "-p", "Once upon a time", "-n", 8, "-c", 256]
    command += ["--temp", 0, "-no-cnv", "-fa", "off"]
    ours = run(PRELOAD, *command)
    (line,) = kvattn_lines(ours.stderr)
    assert "took over nothing" in line and "pass -fa on" in line
    assert ours.stdout == run(*command).stdout
