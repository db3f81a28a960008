"""Times vLLM's CPU attention and kvattn's. It needs kvattn and a CPU build of vLLM.

    python bench/python/vllm_speed.py layer MODEL
    python bench/python/vllm_speed.py engine MODEL [--settings stock u8] [--engine JSON]

`layer` times one layer of 32 query heads and 8 KV heads of 128, and takes only vLLM's configuration
from the model. `engine` times the whole model.

The manual's figures are from the vLLM that the tests set up, with its vector kernel of August 2026
compiled by g++ 12 at -O3, and torch's matrix products on both sides. A layer's are the median of
three runs, and the engine's are from one.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from functools import partial

import torch

STOCK = "stock"
SETTINGS = [STOCK, "bf16", "u8", "u8; key_cache_precision=f16", "u8; key_cache_precision=u8"]
HEADS, KV_HEADS, DIM = 32, 8, 128
CASES = {"16 sequences at 2k": (16, 2048, 1), "256 queries at 4k": (1, 4096, 256)}


def layer_step(
    model: str, setting: str, sequences: int, tokens: int, count: int
) -> Callable[[], torch.Tensor]:
    from vllm.config import set_current_vllm_config
    from vllm.engine.arg_utils import EngineArgs
    from vllm.model_executor.layers.attention import Attention
    from vllm.v1.attention.backends.cpu_attn import CPUAttentionBackend
    from vllm_layer import Driver

    from kvattn.vllm import register
    from kvattn.vllm._backend import Backend

    if setting != STOCK:
        register(setting)
    backend = CPUAttentionBackend if setting == STOCK else Backend
    config = EngineArgs(model, dtype="bfloat16", enforce_eager=True).create_engine_config()
    torch.manual_seed(0)
    keys, values = torch.randn(2, tokens, KV_HEADS, DIM).bfloat16()
    with set_current_vllm_config(config):
        layer = Attention(HEADS, DIM, DIM**-0.5, KV_HEADS, prefix="0", attn_backend=backend)
        driver = Driver(config, layer, sequences, tokens)
    driver.fill(keys, values)
    new = [each[-count:].repeat(sequences, 1, 1) for each in (keys, values)]
    queries = torch.randn(sequences * count, HEADS, DIM).bfloat16()
    return partial(driver.step([tokens] * sequences, [count] * sequences), queries, *new)


def time_layer(arguments: argparse.Namespace) -> None:
    for case, shape in CASES.items():
        steps = {each: layer_step(arguments.model, each, *shape) for each in arguments.settings}
        outs = {name: step().float() for name, step in steps.items()}
        times: dict[str, list[float]] = {name: [] for name in steps}
        for _ in range(arguments.rounds):
            for name, step in steps.items():
                start = time.perf_counter()
                step()
                times[name].append(time.perf_counter() - start)
        first = arguments.settings[0]
        print(f"{case}, on {torch.get_num_threads()} threads, against {first}:")
        for name, each in times.items():
            ratio = statistics.median(a / b for a, b in zip(times[first], each, strict=True))
            error = (outs[name] - outs[first]).norm() / outs[first].norm()
            milliseconds = statistics.median(each) * 1e3
            print(f"  {name:30} {milliseconds:7.2f} ms  {ratio:.2f}x  differs by {error:.4f}")


def time_engine(arguments: argparse.Namespace) -> None:
    """Times the prompts with one new token. Then they come again, as prefixes, for the decoding."""
    from vllm import LLM, SamplingParams

    requests, tokens, new = arguments.requests, arguments.tokens, arguments.new_tokens
    usual = {"max_model_len": tokens + new + 2, "kv_cache_memory_bytes": 2 << 30}
    engine = LLM(arguments.model, **usual | json.loads(arguments.engine))
    torch.manual_seed(0)
    ids = torch.randint(100, 10000, (requests, tokens + 1)).tolist()

    def seconds(prompts: list[list[int]], count: int) -> float:
        settings = SamplingParams(temperature=0, max_tokens=count, ignore_eos=True)
        start = time.perf_counter()
        engine.generate([{"prompt_token_ids": each} for each in prompts], settings, use_tqdm=False)
        return time.perf_counter() - start

    seconds([ids[0][-50:]], 2)
    prefill, decode = seconds(ids, 1), seconds(ids, new)
    print(
        f"{arguments.settings[0]}: {requests * tokens / prefill:.0f} tokens a second in prompts, "
        f"{requests * new / decode:.1f} in decoding ({prefill:.1f} s and {decode:.1f} s)"
    )


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("what", choices=["layer", "engine"])
    parser.add_argument("model", help="a folder or a name")
    parser.add_argument("--settings", nargs="+", default=SETTINGS, help="values of KVATTN_VLLM")
    parser.add_argument("--rounds", type=int, default=41, help="for a layer")
    parser.add_argument("--requests", type=int, default=16)
    parser.add_argument("--tokens", type=int, default=4096, help="in a prompt; whole blocks")
    parser.add_argument("--new-tokens", type=int, default=64)
    parser.add_argument("--engine", default="{}", help="arguments of vllm.LLM, as JSON")
    arguments = parser.parse_args()

    os.environ.setdefault("VLLM_LOGGING_LEVEL", "ERROR")
    if arguments.what == "layer":
        with torch.inference_mode():
            time_layer(arguments)
    elif len(arguments.settings) == 1:
        os.environ["KVATTN_VLLM"] = "" if arguments.settings == [STOCK] else arguments.settings[0]
        time_engine(arguments)
    else:  # a process reads the setting once
        for each in arguments.settings:
            subprocess.run([sys.executable, *sys.argv, "--settings", each], check=True)


if __name__ == "__main__":
    main()
