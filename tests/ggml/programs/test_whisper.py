"""conda-forge's whisper.cpp, on synthesized speech."""

import pytest

from convert_whisper import convert_whisper
from running import BUILD, PRELOAD, PROGRAMS, assert_taken, kvattn_lines, run

SENTENCE = "Good morning. We are going to the market today."


@pytest.fixture(scope="module")
def command(tmp_path_factory):
    folder = tmp_path_factory.mktemp("whisper")
    convert_whisper(BUILD / "models/openai/whisper-tiny", folder / "model.bin")
    run("espeak-ng", "-v", "en-us", "-s", 140, "-w", folder / "spoken.wav", SENTENCE)
    run("sox", "-R", folder / "spoken.wav", "-r", 16000, folder / "speech.wav")
    program = PROGRAMS / "whisper/bin/whisper-cli"
    return [program, "-m", folder / "model.bin", "-f", folder / "speech.wav", "-t", 2, "-nt"]


def test_the_text_is_stocks(command):
    ours = run(PRELOAD, *command)
    assert_taken(ours.stderr)
    assert "going to the market" in ours.stdout
    assert ours.stdout == run(*command).stdout


def test_without_flash_attention_it_says_what_to_pass(command):
    (line,) = kvattn_lines(run(PRELOAD, *command, "-nfa", "-ac", 256).stderr)
    assert "took over nothing: flash attention is off" in line
