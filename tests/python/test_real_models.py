"""SmolLM2 and Whisper give the tokens of stock's eager attention, and the manual's code runs."""

import copy
import re
import subprocess
import wave
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers as hf

from kvattn.transformers import FallbackWarning, disable, enable, make_cache, usage

MANUAL = Path(__file__).parents[2] / "docs" / "transformers.md"
SMOLLM2, WHISPER = "HuggingFaceTB/SmolLM2-135M-Instruct", "openai/whisper-tiny"
STORY = (
    "The morning train left the station at seven. It crossed the river, and climbed into the "
    "hills. Sheep stood in the wet fields. An old man read his paper, and a child counted the "
    "tunnels. At noon they reached the coast, where the boats had just come in. Everyone ate fish"
    " and bread. Then it began to rain, so they waited in the little museum. There were maps, "
    "bottles and bells. In the evening the sky cleared. They walked along the beach, and took the"
    " last train home. Nobody spoke on the way back, because all of them were asleep. It had been"
    " a very good day."
)


def load(kind, name):
    return [
        kind.from_pretrained(name, dtype=torch.float32, attn_implementation=each)
        for each in ("eager", "kvattn")
    ]


@pytest.fixture(scope="module")
def smollm2():
    tokenizer = hf.AutoTokenizer.from_pretrained(SMOLLM2, padding_side="left")
    return *load(hf.AutoModelForCausalLM, SMOLLM2), tokenizer


@pytest.mark.filterwarnings("error::kvattn.transformers.FallbackWarning")
def test_smollm2(smollm2):
    stock, model, tokenizer = smollm2
    inputs = tokenizer([STORY, "The capital of France is"], padding=True, return_tensors="pt")
    right = stock.generate(**inputs, max_new_tokens=12)
    assert (
        model.generate(**inputs, max_new_tokens=12, cache=make_cache(model)).tolist()
        == right.tolist()
    )
    ids = inputs.input_ids[:1]
    with torch.no_grad():
        exact = stock(ids).logits.log_softmax(-1)
        for precision, most in [("u8", 1e-3), ("compact4", 1e-2)]:
            cache = make_cache(model, f"kv_cache_precision={precision}")
            ours = model(ids, cache=cache).logits.log_softmax(-1)
            assert 0 < (exact.exp() * (exact - ours)).sum(-1).mean() < most


def test_a_pipeline_reuses_its_chat(smollm2):
    stock, model, tokenizer = smollm2
    pipes = [hf.pipeline("text-generation", each, tokenizer=tokenizer) for each in (stock, model)]
    enable(model)
    chat = [{"role": "user", "content": "What is the capital of France?"}]
    for _ in range(2):
        right, ours = (pipe(chat, max_new_tokens=3, do_sample=False) for pipe in pipes)
        assert ours == right
        chat = [*ours[0]["generated_text"], {"role": "user", "content": "And of Spain?"}]
    assert usage(model).reused > 30
    disable(model)


@torch.no_grad()
def test_smollm2_after_cuts_and_under_masks(smollm2):
    stock, model, tokenizer = smollm2
    ids = tokenizer(STORY + " " + STORY.upper(), return_tensors="pt").input_ids[:, :263]
    exact = stock(ids, logits_to_keep=140).logits.log_softmax(-1)

    def divergence(ids, cache=None, **arguments):
        cache = cache or make_cache(model, "kv_cache_precision=compact4")
        ours = model(ids, cache=cache, logits_to_keep=140, **arguments).logits.log_softmax(-1)
        return (exact.exp() * (exact - ours)).sum(-1).mean()

    cache = make_cache(model, "kv_cache_precision=compact4")
    plain = divergence(ids, cache)
    cache.crop(-140)
    first = divergence(ids[:, 123:], copy.deepcopy(cache))
    for request in range(8):
        model(ids.roll(9 * request)[:, :140], cache=cache, logits_to_keep=1)
        cache.crop(-140)
    assert divergence(ids[:, 123:], cache) <= 1.5 * first

    causal = torch.ones(1, 1, 263, 263, dtype=torch.bool).tril()
    assert divergence(ids, attention_mask=causal) <= 1.2 * plain
    padded, shown = torch.nn.functional.pad(ids, (16, 0)), torch.arange(-16, 263)[None]
    assert divergence(padded, attention_mask=shown >= 0, position_ids=shown.clamp(0)) <= 1.2 * plain


def test_the_manuals_code_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    blocks = re.findall(r"^```python\n(.*?)^```", MANUAL.read_text(), re.DOTALL | re.MULTILINE)
    assert blocks
    exec(compile("\n".join(blocks), MANUAL, "exec"), {})


@pytest.fixture(scope="module")
def speech(tmp_path_factory):
    """More than 30 seconds, at 16 kHz."""
    path = tmp_path_factory.mktemp("speech") / "story.wav"
    subprocess.run(["espeak-ng", "-s", "150", "-w", path, STORY], check=True)
    with wave.open(str(path)) as file:
        samples = np.frombuffer(file.readframes(file.getnframes()), np.int16) / 32768
        times = np.arange(len(samples)) / file.getframerate()
    assert times[-1] > 35
    return np.interp(np.arange(0, times[-1], 1 / 16000), times, samples)


@pytest.fixture(scope="module")
def whisper():
    return *load(hf.WhisperForConditionalGeneration, WHISPER), hf.AutoProcessor.from_pretrained(
        WHISPER
    )


@pytest.mark.filterwarnings("error::kvattn.transformers.FallbackWarning")
def test_whisper_beyond_30_seconds(whisper, speech):
    stock, model, processor = whisper
    inputs = processor(
        [speech, speech[:100_000]],
        sampling_rate=16000,
        truncation=False,
        padding="longest",
        return_attention_mask=True,
        return_tensors="pt",
    )
    settings = {"language": "en", "return_timestamps": True}
    ours = model.generate(**inputs, **settings, cache=make_cache(model))
    assert ours.tolist() == stock.generate(**inputs, **settings).tolist()
    assert "good day" in processor.decode(ours[0])


def test_whisper_with_beams_and_token_timestamps(whisper, speech):
    stock, model, processor = whisper
    inputs = processor(
        speech[:80_000], sampling_rate=16000, return_attention_mask=True, return_tensors="pt"
    )
    beams = {"num_beams": 2, "max_new_tokens": 12}
    ours = model.generate(**inputs, **beams, cache=make_cache(model))
    assert ours.tolist() == stock.generate(**inputs, **beams).tolist()
    enable(model)
    assert model.generate(**inputs, **beams).tolist() == ours.tolist()
    disable(model)
    timed = {"language": "en", "return_token_timestamps": True, "max_new_tokens": 12}
    with pytest.warns(FallbackWarning):
        ours = model.generate(**inputs, **timed, cache=make_cache(model))
    torch.testing.assert_close(
        ours["token_timestamps"], stock.generate(**inputs, **timed)["token_timestamps"]
    )
