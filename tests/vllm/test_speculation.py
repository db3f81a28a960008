"""Speculative decoding. It runs last: once it has loaded numba, vLLM can start no other engine."""

from expected import NEW_TOKENS, SMOL, tokens
from vllm import SamplingParams


def test_drafts_are_verified_and_overwritten(start, smol):
    drafts = {"method": "ngram", "num_speculative_tokens": 4, "prompt_lookup_max": 2}
    engine = start(
        SMOL, speculative_config=drafts | {"prompt_lookup_min": 1}, disable_log_stats=False
    )
    settings = SamplingParams(temperature=0, max_tokens=NEW_TOKENS, ignore_eos=True)
    results = engine.generate([{"prompt_token_ids": each} for each in smol.prompts], settings)
    assert tokens(results) == smol.answers
    counts = {m.name: getattr(m, "value", None) for m in engine.get_metrics()}
    accepted, all_drafts = (
        counts[f"vllm:spec_decode_num_{n}_tokens"] for n in ("accepted", "draft")
    )
    assert 0 < accepted < all_drafts
