"""Keeps vLLM on loopback and quiet, and starts engines. Start .ci/vllm.sh."""

import gc
import os
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
STAND_INS = str(Path(__file__).with_name("stand_ins"))
sys.path += [STAND_INS, str(ROOT / "bench" / "python")]
os.environ |= {
    "PYTHONPATH": os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), STAND_INS])),
    "KVATTN_VLLM": "f32",
    "VLLM_TARGET_DEVICE": "cpu",
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",  # there may be more workers than cores
    "VLLM_CACHE_ROOT": str(ROOT / "build" / "vllm-cache"),
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
}


@pytest.fixture
def start():
    """Starts an engine in this process. Without `vllm._C`, its other operators are torch's."""
    from vllm import LLM
    from vllm.distributed import cleanup_dist_env_and_memory

    engines = []

    def start(model, **settings):
        usual = {
            "dtype": "float32",
            "max_model_len": 448,
            "kv_cache_memory_bytes": 1 << 27,
            "enforce_eager": True,
            "compilation_config": {"custom_ops": ["none"]},
        }
        engines.append(LLM(str(model), **usual | settings))
        return engines[-1]

    yield start
    while engines:
        engines.pop().llm_engine.engine_core.shutdown()
    gc.unfreeze()
    cleanup_dist_env_and_memory()


@pytest.fixture(scope="session")
def smol():
    from expected import Smol

    return Smol()
