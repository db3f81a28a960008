"""The script that writes the manual's figures, and the folders that the peers' harness takes."""

from pathlib import Path

import pytest

import blocks
import peer_tables
from ggml_folders import FolderError, parse_folder
from pages import PageError, fill, spread, table

ROOT = Path(__file__).parents[2]


def block(name, text=""):
    return f"<!-- figures: {name} -->\n{text}<!-- end -->"


def test_filling_replaces_only_the_blocks():
    page = f"before\n{block('a', 'old')}\nbetween\n{block('b')}\nafter\n"
    made = {"a": table(["x", "y"], [["1", "2"]]), "b": r"\1"}
    a, b = block("a", "| x | y |\n| --- | --: |\n| 1 | 2 |\n"), block("b", "\\1\n")
    assert fill(page, made) == f"before\n{a}\nbetween\n{b}\nafter\n"
    assert fill(fill(page, made), made) == fill(page, made)


@pytest.mark.parametrize(
    "page",
    [
        block("a"),
        block("a") + block("b") + block("c"),
        block("a") + block("b") + block("b"),
        "<!-- figures: a -->\nprose that must not be lost\n" + block("b"),
    ],
)
def test_wrong_markers_are_refused(page):
    with pytest.raises(PageError, match="should mark"):
        fill(page, {"a": "", "b": ""})


@pytest.mark.parametrize("name", blocks.PAGES)
def test_the_pages_mark_the_blocks_that_are_made(name):
    made = {each: f"the new {each}" for each in blocks.PAGES[name]}
    page = fill((ROOT / name).read_text("utf-8"), made)
    assert all(block(each, f"{text}\n") in page for each, text in made.items())


def test_a_loss_is_bold():
    assert spread([0.5, 0.9, 1.2]) == "**0.90** (0.50–1.20)"
    assert spread([0.999]) == "1.00 (1.00–1.00)"


def pair(library, *ratios):
    peer = {"config": {"library": library, "cache": "f16"}, "error": 0.1}
    return {"peer": peer, "ours": peer, "ratios": ratios}


def peer_results():
    versions = {"kvattn": "abc (avx2)", "fork": "(avx2)", "torch": "2.0+cu1 (avx2)"}
    results = {part: {"versions": versions, "contests": []} for part in peer_tables.PARTS}
    results["whisper"]["contests"] = [
        {"workload": "whisper-self", "bits": 16, "pairs": [pair("fork", 0.5), pair("torch", 3)]},
        {"workload": "whisper-self", "bits": 4, "pairs": [pair("torch", 1, 2, 9)]},
    ]
    return results


def test_the_tables_of_peers():
    results = peer_results()
    assert peer_tables.versions(results) == {"fork": "", "PyTorch": "2.0"}
    assert peer_tables.summary(results).splitlines()[2:] == [
        "| `whisper-self` | **0.50** (0.50–0.50) fork |  | 2.00 (1.00–9.00) PyTorch |"
    ]
    assert peer_tables.whisper(results).splitlines()[2:] == [
        "| fork |  |  |  | **0.50** |  |  |",
        "| PyTorch |  |  |  | 3.00 |  | 2.00 |",
    ]


def test_the_headline_is_short_and_hides_no_loss():
    results = peer_results()
    results["prompts"]["contests"] = [
        {"workload": name, "bits": 16, "pairs": [pair("torch", ratio)]}
        for name, ratio in [("prefill", 1.5), ("chunk", 1.25)]
    ]
    results["times"] = {"machine": {"cpu": "Some CPU", "threads": 2}}
    results["llama"] = {"rows": [{"case": "decode-32k", "cache": "q8_0", "over_any": [3]}]}
    results["transformers"] = {"cases": {"long": {"DynamicCache": [5], "StaticCache": [4]}}}
    words = blocks.headline(results).split()
    assert len(words) < 100
    for part in ["Some CPU", "0.50x to 2.00x", "1.25x to 1.50x", "3.0x", "stand-in", "135M 4.0x"]:
        assert part in " ".join(words)


@pytest.mark.parametrize("change", [{"machine": {"cpu": "another"}}, {"versions": {"torch": ""}}])
def test_parts_must_share_their_machine_and_peers(change):
    results = {part: found | {"machine": {"cpu": "one"}} for part, found in peer_results().items()}
    blocks.check_alike(results)
    results["prompts"] |= change
    with pytest.raises(PageError, match="'prompts' had"):
        blocks.check_alike(results)


def make_files(folder, *names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).touch()


def test_an_installed_ggml(tmp_path):
    libraries = ["lib/libggml-cpu.so", "lib/libggml-base.so"]
    make_files(tmp_path, "include/ggml.h", "include/ggml-cpu.h", "lib/libggml.so", *libraries)
    found = parse_folder(f"mine={tmp_path}")
    assert (found.name, found.version, found.is_old) == ("mine", "", False)
    assert found.libraries == [tmp_path / name for name in libraries]


def test_a_checkout_with_the_old_interface(tmp_path):
    make_files(tmp_path, "include/llama.h", "ggml/include/ggml.h", "build/ggml/src/libggml.so")
    found = parse_folder(f"ik_llama.cpp@1 of May={tmp_path}")
    assert (found.name, found.version, found.is_old) == ("ik_llama.cpp", "1 of May", True)
    assert found.headers == tmp_path / "ggml/include"
    assert found.libraries == [tmp_path / "build/ggml/src/libggml.so"]


@pytest.mark.parametrize(
    ("text", "files", "message"),
    [
        ("{}", [], "is not NAME=FOLDER"),
        ("a/b={}", [], "is not NAME=FOLDER"),
        ("a={}/missing", [], "there is no folder"),
        ("a={}", ["lib/libggml.so"], "has no ggml.h"),
        ("a={}", ["include/ggml.h"], "has no libggml.so"),
        ("a={}", ["include/ggml.h", "include/ggml-cpu.h", "lib/libggml.so"], "no libggml-cpu.so"),
    ],
)
def test_unusable_folders_are_refused(tmp_path, text, files, message):
    make_files(tmp_path, *files)
    with pytest.raises(FolderError, match=message):
        parse_folder(text.format(tmp_path))
