"""The tables that come from the JSON of scripts/bench-llama.sh and scripts/bench-python.sh."""

from collections.abc import Mapping
from statistics import median

from pages import Json, spread, table

LLAMA_CASES = {
    "decode-128": "Decoding at 128 tokens",
    "decode-8k": "Decoding at 8k",
    "decode-32k": "Decoding at 32k",
    "prompt-8k": "A prompt of 256 tokens at 8k",
}
STOCK_CACHES = ["DynamicCache", "StaticCache"]
TRANSFORMERS_CASES = {
    "short": "Decoding at 64 tokens",
    "long": "Decoding at 8,000",
    "question": "The first token for a second question on 4,000, with `enable`",
}


def llama_rows(results: Mapping[str, Json]) -> dict[tuple[str, str], Json]:
    return {(row["case"], row["cache"]): row for row in results["llama"]["rows"]}


def llama(results: Mapping[str, Json]) -> str:
    found = llama_rows(results)
    columns = [(cache, "over_alike") for cache in ("f16", "q8_0", "q4_0")] + [("q8_0", "over_any")]
    rows = [
        [label, *(spread(found[case, c][key]) if (case, c) in found else "" for c, key in columns)]
        for case, label in LLAMA_CASES.items()
    ]
    return table(["", "f16", "q8_0", "q4_0", "q8_0, over stock's fastest"], rows)


def llama_headline(results: Mapping[str, Json]) -> float:
    return float(median(llama_rows(results)["decode-32k", "q8_0"]["over_any"]))


def transformers_headline(results: Mapping[str, Json]) -> float:
    """Decoding in the long context, over the faster of the stock caches."""
    found = results["transformers"]["cases"]["long"]
    return float(min(median(found[cache]) for cache in STOCK_CACHES))


def transformers(results: Mapping[str, Json]) -> str:
    result = results["transformers"]
    found = result["cases"]
    rows = [
        [label, *(spread(found[case][c]) if c in found[case] else "" for c in STOCK_CACHES)]
        for case, label in TRANSFORMERS_CASES.items()
    ]
    return table([f"In {result['dtype']}", *(f"Over `{cache}`" for cache in STOCK_CACHES)], rows)
