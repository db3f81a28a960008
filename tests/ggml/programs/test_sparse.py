"""Whole graphs of the models that have an indexer, in llama-cpp-python's llama.cpp.

At a near tie, rounding may make stock and kvattn choose different keys. So stock's scores are first
compared with ours, and then replaced by them. After that, every token's logits must agree.
"""

import json
import re
import sys
from dataclasses import asdict

import numpy as np
import pytest

import sparse_chats
from running import PRELOAD, ROOT, TAKEN, kvattn_lines, run
from side import Settings
from sparse_chats import BATCHES, PROMPT, read_chats
from sparse_models import FAMILIES, TOP, write_sparse_model

INDEXER_TAKEN = "kvattn: took over the indexer"
F16 = Settings("f16", "f16")
# We may round the indexer's queries to int16, and for q4_0 to int8.
MOST_SCORE_ERROR = {"f32": 1e-6, "f16": 1e-3, "q8_0": 1e-3, "q5_1": 1e-3, "q4_0": 1.5e-2}
# For quantized keys, stock rounds attention's queries to int8.
MOST_LOGIT_ERROR = {"f32": 1e-5, "f16": 1e-5, "q8_0": 2e-2, "q5_1": 2e-2, "q4_0": 2e-2}


def errors(numbers, reference):
    return np.linalg.norm(numbers - reference, axis=-1) / np.linalg.norm(reference, axis=-1)


class Ours:
    def __init__(self, model, settings, cells, *environment):
        self.model, self.settings, self.cells = model, settings, cells
        output = model.with_suffix(".npz")
        command = [sys.executable, "-B", sparse_chats.__file__, model, json.dumps(asdict(settings))]
        environment += (f"PYTHONPATH={ROOT / 'bench/llama'}",)
        self.lines = kvattn_lines(run("env", *environment, PRELOAD, *command, cells, output).stderr)
        self.logits, *self.scores = np.load(output).values()

    def stock_choosing_alike(self, settings):
        """Its logits, and its own scores."""
        own = []

        def replace(scores):
            own.append(scores.copy())
            scores[:] = self.scores[len(own) - 1]

        return read_chats(self.model, settings, self.cells, replace), own

    def assert_as_stock(self):
        logits, scores = self.stock_choosing_alike(self.settings)
        for ours, stock in zip(self.scores, scores, strict=True):
            visible = np.isfinite(stock)
            assert (ours[~visible] == -np.inf).all()
            assert errors(ours[visible], stock[visible]) <= MOST_SCORE_ERROR[self.settings.keys]
        assert errors(self.logits, logits).max() <= MOST_LOGIT_ERROR[self.settings.keys]


@pytest.mark.parametrize(
    "cache, cells",
    [
        ("f16", "unified"),
        ("f16", "apart"),
        ("q8_0", "unified"),
        ("q4_0", "apart"),
        ("q5_1", "apart"),
    ],
)
@pytest.mark.parametrize("family", FAMILIES)
def test_every_node_is_taken_and_gives_what_stock_does(family, cache, cells, tmp_path):
    model, settings = write_sparse_model(family, tmp_path), Settings(cache, cache)
    ours = Ours(model, settings, cells, "KVATTN_GGML_LOG=detail", "KVATTN_GGML_EXACT=off")
    ours.assert_as_stock()

    *kinds, totals = ours.lines
    assert sorted(re.split(r": \d", line)[0] for line in kinds) == [TAKEN, INDEXER_TAKEN]
    assert all(f"{cache} keys" in line for line in kinds)
    nodes = len(BATCHES) * (4 if family == "deepseek4" else 3) + len(ours.scores)
    assert totals == f"kvattn: took over {2 * nodes} nodes in all, and left 0 to ggml"


@pytest.mark.parametrize("family", FAMILIES)
def test_left_to_itself_stock_agrees_on_most_tokens_and_one_more_key_on_none(family, tmp_path):
    model, other = (write_sparse_model(family, tmp_path, top) for top in (TOP, TOP + 1))
    ours = Ours(model, F16, "unified").logits
    stock, with_more = (errors(ours, read_chats(x, F16, "unified")) for x in (model, other))
    assert np.mean(stock <= MOST_LOGIT_ERROR["f16"]) >= 0.95
    assert with_more[-100:].min() > max(MOST_LOGIT_ERROR.values())


@pytest.mark.parametrize("family", ["deepseek32", "glm-dsa"])
def test_exact_tokens_serve_the_chosen_keys(family, tmp_path):
    ours = Ours(write_sparse_model(family, tmp_path), Settings("q4_0", "q4_0"), "unified")
    exact, stock = (ours.stock_choosing_alike(x)[0] for x in (F16, ours.settings))
    error = errors(ours.logits, exact)
    assert error[:PROMPT].max() <= MOST_LOGIT_ERROR["f16"]
    assert (error <= errors(stock, exact)).all()


def test_without_flash_attention_it_takes_the_indexer_and_says_so(tmp_path):
    ours = Ours(
        write_sparse_model("deepseek32", tmp_path), Settings("f32", "f32", False), "unified"
    )
    ours.assert_as_stock()
    indexer, attention = ours.lines
    assert indexer.startswith(f"{INDEXER_TAKEN}: 32 heads, f32 keys of 128")
    assert attention.startswith("kvattn: left some attention to ggml: flash attention is off")
