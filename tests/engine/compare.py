"""Compares the example engine, on an f32 cache, with Hugging Face transformers in float32.

It needs torch and transformers. With --record it also writes the extract of transformers' answers
that real_model_test.cpp checks, so that CI needs neither.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
import transformers

STEPS = 64
TOLERANCE = 1e-3
PROMPT = (
    'The lighthouse keeper\'s log for 14 March 1893 is short. "Wind north-east, glass falling," '
    "it says; \"lamp lit at 6:05, and the café's boat not back.\"  He'd kept the light for "
    "twenty-seven years, and had never written more than he must. The next page is different. It "
    "is covered on both sides, in a small and hurried hand, and it tells how"
)
AWKWARD_TEXTS = [
    "",
    "  two spaces,\ttabs\t\tand\r\n\r\nline ends   \n",
    "I'LL say they're 1234567 or ½, ٣ and Ⅷ: x2y",
    "naïve e\u0301 光 🙂🙂 \u00a0\u2003end",
    "<|im_start|>user\nHi<|im_end|> <|im_end|<|endoftext|>",
    "aaaaaaaaaaaaa ------------- ====",
]


def run_engine(engine: Path, folder: Path, prompt: str) -> tuple[str, torch.Tensor]:
    """The text, and each step's logits after one another."""
    with tempfile.TemporaryDirectory() as scratch:
        dump = Path(scratch) / "logits"
        command = [
            str(engine.resolve()),
            "--model",
            str(folder),
            "--cache",
            "kv_cache_precision=f32",
        ]
        command += ["--prompt", prompt, "--tokens", str(STEPS), "--logits", str(dump)]
        text = subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout
        logits = torch.frombuffer(bytearray(dump.read_bytes()), dtype=torch.float32)
    return text.decode(errors="replace").removesuffix("\n"), logits


def run_transformers(folder: Path, prompt: list[int]) -> tuple[list[int], torch.Tensor]:
    """The greedy tokens, and their logits as [step][token]."""
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    output = model.generate(
        torch.tensor([prompt]),
        max_new_tokens=STEPS,
        do_sample=False,
        repetition_penalty=1.0,
        output_logits=True,
        return_dict_in_generate=True,
    )
    return output.sequences[0, len(prompt) :].tolist(), torch.cat(output.logits)


def extract(logits: torch.Tensor) -> list[list[tuple[int, float]]]:
    """For each step, the three highest logits and three from elsewhere."""
    steps = []
    for step, row in enumerate(logits):
        tokens = row.topk(3).indices.tolist() + [(3 * step + i) * 251 % len(row) for i in range(3)]
        steps.append([(token, round(row[token].item(), 5)) for token in tokens])
    return steps


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("engine", type=Path, help="the program kvattn-engine")
    parser.add_argument("model", type=Path, help="the model's folder")
    parser.add_argument("--prompt", default=PROMPT)
    parser.add_argument("--record", type=Path, metavar="FILE")
    flags = parser.parse_args()

    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_file=str(flags.model / "tokenizer.json")
    )
    prompt = tokenizer.encode(flags.prompt)
    tokens, expected = run_transformers(flags.model, prompt)
    expected_text = tokenizer.decode(tokens, skip_special_tokens=True)
    if flags.record:
        record = {
            "source": f"compare.py, with transformers {transformers.__version__}",
            "prompt": flags.prompt,
            "text": expected_text,
            "encodings": {text: tokenizer.encode(text) for text in AWKWARD_TEXTS},
            "logits": extract(expected),
        }
        flags.record.write_text(json.dumps(record) + "\n")

    text, logits = run_engine(flags.engine, flags.model, flags.prompt)
    same = text == expected_text and logits.numel() == expected.numel()
    error = (logits - expected.flatten()).abs().max().item() if same else float("inf")
    print(f"{len(prompt)} tokens of prompt, and {len(tokens)} generated")
    print(f"the text {'is the same' if same else 'differs'}; logits differ by up to {error:.1e}")
    return 0 if error <= TOLERANCE else 1


if __name__ == "__main__":
    sys.exit(main())
