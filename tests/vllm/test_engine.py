"""SmolLM2 in vLLM's engine and server, against transformers."""

import json
import os
import re
import signal
import socket
import subprocess
import sys
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress

import pytest
from expected import NEW_TOKENS, SMOL, generate, tokens

from kvattn.vllm._backend import Layer


def test_greedy_text_with_chunked_prefill_and_a_reused_prefix(start, smol):
    engine = start(SMOL, max_num_batched_tokens=50, max_num_seqs=4)
    kinds = engine.apply_model(lambda model: [getattr(m, "impl", None) for m in model.modules()])
    assert sum(isinstance(each, Layer) for each in kinds[0]) == 30

    first = generate(engine, smol.prompts[:1])
    others = generate(engine, smol.prompts[1:])
    assert tokens(first + others) == smol.answers
    assert [each.num_cached_tokens for each in first + others] == [0, 128, 128, 0]


def test_preempted_requests_resume(start, smol):
    """Two prompts fill all blocks, and then their answers need more."""
    blocks = 1 + sum(-(-len(each) // 16) for each in smol.prompts[:2])
    engine = start(
        SMOL,
        block_size=16,
        num_gpu_blocks_override=blocks,
        max_model_len=256,
        enable_prefix_caching=False,
        disable_log_stats=False,
    )
    results = tokens(generate(engine, smol.prompts, count=20))
    assert [each[:NEW_TOKENS] for each in results] == smol.answers
    assert results[:2] == [tokens(generate(engine, [p], count=20))[0] for p in smol.prompts[:2]]
    (preemptions,) = (m.value for m in engine.get_metrics() if m.name == "vllm:num_preemptions")
    assert preemptions > 0


@contextmanager
def server(log, setting, *flags):
    """`vllm serve` on loopback. Gives a function that completes a prompt."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = [sys.executable, "-m", "vllm.entrypoints.cli.main", "serve", str(SMOL), *flags]
    command += ["--host=127.0.0.1", f"--port={port}", "--max-model-len=512"]
    command += [f"--kv-cache-memory-bytes={1 << 27}", "--max-num-batched-tokens=128"]
    command += ["--max-num-seqs=4"]
    environment = os.environ | {"KVATTN_VLLM": setting, "VLLM_ENABLE_V1_MULTIPROCESSING": "1"}
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def complete(ids):
        body = {"prompt": ids, "temperature": 0, "max_tokens": NEW_TOKENS, "ignore_eos": True}
        body |= {"return_token_ids": True}
        url, headers = (
            f"http://127.0.0.1:{port}/v1/completions",
            {"Content-Type": "application/json"},
        )
        request = urllib.request.Request(url, json.dumps(body).encode(), headers)
        with opener.open(request, timeout=300) as reply:
            return json.load(reply)["choices"][0]["token_ids"]

    with log.open("w") as out:
        process = subprocess.Popen(
            command, env=environment, stdout=out, stderr=out, start_new_session=True
        )
    try:
        deadline = time.monotonic() + 900
        while "Application startup complete" not in log.read_text():
            assert process.poll() is None and time.monotonic() < deadline, log.read_text()
            time.sleep(0.5)
        yield complete
    finally:
        with suppress(ProcessLookupError):
            process.terminate()
            with suppress(subprocess.TimeoutExpired):
                process.wait(30)
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()
        print(log.read_text())


def test_a_compiled_server_in_u8_fits_more_tokens(tmp_path, smol):
    """With vLLM's defaults: bfloat16, and torch.compile."""
    log = tmp_path / "log"
    with server(log, "u8") as complete, ThreadPoolExecutor() as pool:
        answers = list(pool.map(complete, smol.prompts))
    assert [each[:3] for each in answers] == [each[:3] for each in smol.answers]
    assert "stores bf16 keys and u8 values" in log.read_text()

    (capacity,) = re.findall(r"KV cache size: ([\d,]+) tokens", log.read_text())
    in_bfloat16 = (1 << 27) / (30 * 3 * 64 * 2 * 2)
    assert int(capacity.replace(",", "")) > 1.2 * in_bfloat16


@pytest.mark.parametrize("kind, workers", [("tensor", 3), ("pipeline", 2)])
def test_a_model_over_several_processes(tmp_path, smol, kind, workers):
    """A pipeline needs vLLM's warm-up, which an eager engine skips. So it traces the model."""
    log = tmp_path / "log"
    compilation = {
        "mode": 2 if kind == "pipeline" else 0,
        "backend": "eager",
        "custom_ops": ["none"],
    }
    flags = [f"--{kind}-parallel-size={workers}", "--dtype=float32"]
    flags += [f"--compilation-config={json.dumps(compilation)}"]
    with server(log, "f32", *flags) as complete, ThreadPoolExecutor() as pool:
        assert list(pool.map(complete, smol.prompts)) == smol.answers
    assert log.read_text().count("stores f32 keys") == workers
