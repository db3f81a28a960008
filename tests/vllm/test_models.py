"""Each kind of attention in vLLM's engine, on small random models, against transformers."""

import numpy as np
import pytest
import torch
import transformers
from expected import SMOL, generate, tokens
from vllm import SamplingParams

SIZES = {"vocab_size": 256, "hidden_size": 128, "num_attention_heads": 4, "initializer_range": 0.1}
LAYERS = SIZES | {"intermediate_size": 128, "num_hidden_layers": 4, "num_key_value_heads": 2}
LAYERS |= {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}

DECODERS = {
    "windows and softcap": transformers.Gemma2Config(
        **LAYERS,
        head_dim=32,
        sliding_window=40,
        attn_logit_softcapping=1.0,
        query_pre_attn_scalar=8,
    ),
    "alibi": transformers.BloomConfig(**SIZES),
    "unequal heads and shared caches": transformers.Gemma4TextConfig(
        **LAYERS,
        head_dim=32,
        global_head_dim=64,
        sliding_window=40,
        layer_types=["sliding_attention", "full_attention"] * 2,
        num_kv_shared_layers=2,
        vocab_size_per_layer_input=256,
        hidden_size_per_layer_input=16,
    ),
    "recurrent layers": transformers.Lfm2Config(
        **LAYERS, full_attn_idxs=[1, 3], conv_dim=128, block_dim=128
    ),
}


def save(kind, config, folder):
    torch.manual_seed(0)
    model = kind.from_config(config, attn_implementation="eager").eval()
    model.save_pretrained(folder)
    return model


def random_prompts(*lengths):
    return [torch.randint(3, 256, (length,)).tolist() for length in lengths]


@pytest.mark.parametrize("name", DECODERS)
@torch.no_grad()
def test_a_decoder(start, tmp_path, monkeypatch, name):
    # Otherwise vLLM would pack a convolution's weights for a kernel of its own.
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: False)
    model = save(transformers.AutoModelForCausalLM, DECODERS[name], tmp_path)
    engine = start(
        tmp_path, skip_tokenizer_init=True, block_size=48, max_num_batched_tokens=64, max_num_seqs=4
    )
    prompts = random_prompts(150, 3, 70)
    results = generate(engine, prompts, count=30)
    for prompt, answer, result in zip(prompts, tokens(results), results, strict=True):
        logits = model(torch.tensor([prompt + answer])).logits[0, len(prompt) - 1 : -1]
        expected = logits.log_softmax(-1)[range(30), answer]
        found = [
            step[id].logprob for step, id in zip(result.outputs[0].logprobs, answer, strict=True)
        ]
        torch.testing.assert_close(torch.tensor(found), expected, atol=1e-3, rtol=0)


@torch.no_grad()
def test_an_encoder_with_windows(start, tmp_path):
    config = transformers.ModernBertConfig(
        **LAYERS, local_attention=16, cls_token_id=1, sep_token_id=2
    )
    model = save(transformers.AutoModel, config, tmp_path)
    engine = start(
        tmp_path, tokenizer=str(SMOL), runner="pooling", pooler_config={"pooling_type": "MEAN"}
    )
    prompts = random_prompts(150, 3, 70)
    results = engine.embed([{"prompt_token_ids": each} for each in prompts])
    for prompt, result in zip(prompts, results, strict=True):
        expected = model(torch.tensor([prompt])).last_hidden_state[0].mean(0)
        found = torch.tensor(result.outputs.embedding)
        torch.testing.assert_close(found, expected / expected.norm(), atol=1e-5, rtol=0)


@torch.no_grad()
def test_whispers_cross_attention(start):
    """There are three sounds for two places, so one begins while another is being decoded."""
    name = "openai/whisper-tiny"
    model = transformers.WhisperForConditionalGeneration.from_pretrained(name)
    processor = transformers.WhisperProcessor.from_pretrained(name)
    engine = start(name, max_num_seqs=2, max_num_batched_tokens=3000)
    prompt = processor.tokenizer.convert_tokens_to_ids(
        ["<|startoftranscript|>", "<|en|>", "<|transcribe|>", "<|notimestamps|>"]
    )
    time = np.arange(32000, dtype=np.float32) / 16000
    sounds = [np.sin(pitch * time**2) * np.sin(9 * time) for pitch in (900, 2000, 5000)]
    requests = [
        {
            "encoder_prompt": {"prompt": "", "multi_modal_data": {"audio": (sound, 16000)}},
            "decoder_prompt": {"prompt_token_ids": prompt},
        }
        for sound in sounds
    ]
    settings = [
        SamplingParams(temperature=0, max_tokens=count, ignore_eos=True, logprobs=0)
        for count in (8, 2, 5)
    ]
    results = engine.generate(requests, settings)
    for sound, answer, result in zip(sounds, tokens(results), results, strict=True):
        features = processor(sound, sampling_rate=16000, return_tensors="pt").input_features
        logits = model(features, decoder_input_ids=torch.tensor([prompt + answer])).logits
        expected = logits[0, len(prompt) - 1 : -1].log_softmax(-1)[range(len(answer)), answer]
        found = [
            step[id].logprob for step, id in zip(result.outputs[0].logprobs, answer, strict=True)
        ]
        torch.testing.assert_close(torch.tensor(found), expected, atol=2e-3, rtol=0)
