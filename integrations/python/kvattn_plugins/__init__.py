"""The entry points that other programs call whenever kvattn is installed.

They lie outside the package, so that a program that has not asked for kvattn loads nothing of it.
"""

import os


def vllm() -> None:
    """vLLM calls this in each of its processes."""
    if setting := os.environ.get("KVATTN_VLLM", "").strip():
        from kvattn.vllm import register

        register(setting)
