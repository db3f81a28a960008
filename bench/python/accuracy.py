"""A cache's KL from a float32 one: under masks, with padding, and after it has been cut back."""

import copy
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from kvattn.transformers import make_cache

PREFIX, REQUEST, REQUESTS, PADS = 123, 140, 100, 16  # tokens, but for the number of requests


@torch.no_grad()
def report(name: str, config: str, text: str) -> None:
    """Each figure is the mean over the same tokens: those of the text's first request."""
    model: Any = AutoModelForCausalLM.from_pretrained(
        name, dtype=torch.float32, attn_implementation="kvattn"
    )
    everything = AutoTokenizer.from_pretrained(name)(text, return_tensors="pt").input_ids
    length = PREFIX + REQUEST
    if everything.shape[1] < length + REQUEST:
        raise SystemExit(f"the text needs {length + REQUEST} tokens or more")
    ids, others = everything[:, :length], everything[:, length:]

    def predict(ids: torch.Tensor, cache: object, **arguments: torch.Tensor) -> torch.Tensor:
        logits: torch.Tensor = model(ids, cache=cache, logits_to_keep=REQUEST, **arguments).logits
        return logits.double().log_softmax(-1)

    exact = predict(ids, make_cache(model, "kv_cache_precision=f32"))

    def show(case: str, ids: torch.Tensor, cache: object, **arguments: torch.Tensor) -> None:
        divergence = (exact.exp() * (exact - predict(ids, cache, **arguments))).sum(-1).mean()
        print(f"{case}: KL {divergence * 1e6:.0f} millionths", flush=True)

    show("a plain prompt", ids, make_cache(model, config))
    causal = torch.ones(1, 1, length, length, dtype=torch.bool).tril()
    mask = torch.where(causal, 0, torch.finfo(torch.float32).min)
    show("with a 4D mask", ids, make_cache(model, config), attention_mask=mask)
    positions = torch.arange(-PADS, length)[None]
    show(
        f"with {PADS} left pads",
        torch.nn.functional.pad(ids, (PADS, 0)),
        make_cache(model, config),
        attention_mask=positions >= 0,
        position_ids=positions.clamp(0),
    )

    cache = make_cache(model, config)
    model(ids[:, :PREFIX], cache=cache, logits_to_keep=1)
    for done in range(1, REQUESTS + 1):
        model(others.roll(REQUEST * (1 - done))[:, :REQUEST], cache=cache, logits_to_keep=1)
        cache.crop(-REQUEST)
        if done in (1, REQUESTS):
            show(f"after request {done} was cut back", ids[:, PREFIX:], copy.deepcopy(cache))
