"""SmolLM2's answers with a q4_0 cache, in llama-cpp-python's llama.cpp."""

import pytest

from answers import REFERENCE, answers, divergences
from running import PRELOAD
from side import Settings

# The most of stock's divergence that is left. Shifted tokens have no exact copies.
SHARES = {"prompt": 0.1, "decoding": 0.1, "crowd": 0.1, "rolled_back": 0.1, "two_contexts": 0.1}
SHARES |= {"restored": 0.1, "shifted": 1}


@pytest.mark.parametrize("way", SHARES)
def test_exact_tokens(smollm, way):
    reference = answers(PRELOAD, smollm, REFERENCE, [way])
    stock, ours = (
        divergences(reference, answers(PRELOAD, smollm, Settings("q4_0", "q4_0", True, on), [way]))
        for on in (False, True)
    )
    print(f"stock {stock}, kvattn {ours}")
    assert ours[way] <= SHARES[way] * stock[way]
