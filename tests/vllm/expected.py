"""What transformers says, with its own attention."""

from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, PreTrainedModel, PreTrainedTokenizerFast
from vllm import LLM, RequestOutput, SamplingParams

SMOL = Path(__file__).parents[2] / "build/models/HuggingFaceTB/SmolLM2-135M-Instruct"
NEW_TOKENS = 12

STORY = (
    "Mara kept the lighthouse on the north cape for eleven years. Each evening she climbed the "
    "ninety steps, wiped the salt from the glass, and wrote the weather in a green book. "
) * 4
QUESTIONS = ["The colour of her book was", "The number of steps was", "Each evening, Mara"]


def greedy(model: PreTrainedModel, ids: list[int], count: int = NEW_TOKENS) -> list[int]:
    out = model.generate(
        torch.tensor([ids]), max_new_tokens=count, do_sample=False, eos_token_id=None
    )
    return list(out[0, len(ids) :].tolist())


class Smol:
    """Prompts of over a block that share most of their tokens, a short one, and their answers."""

    def __init__(self) -> None:
        tokenizer = PreTrainedTokenizerFast(tokenizer_file=str(SMOL / "tokenizer.json"))
        texts = [STORY + each for each in QUESTIONS] + ["The capital of France is"]
        self.model = AutoModelForCausalLM.from_pretrained(SMOL, dtype=torch.float32)
        self.prompts = [tokenizer.encode(each) for each in texts]
        self.answers = [greedy(self.model, each) for each in self.prompts]
        self.decode = tokenizer.decode


def generate(engine: LLM, prompts: list[list[int]], count: int = NEW_TOKENS) -> list[RequestOutput]:
    settings = SamplingParams(temperature=0, max_tokens=count, ignore_eos=True, logprobs=0)
    requests = [{"prompt_token_ids": each} for each in prompts]
    return list(engine.generate(requests, settings, use_tqdm=False))


def tokens(results: list[RequestOutput]) -> list[list[int]]:
    return [list(each.outputs[0].token_ids) for each in results]
