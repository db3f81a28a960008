"""Threads: Python's, torch's and the package's own."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import kvattn
from programs import SETUP, build_library, run
from reference import normal


def test_it_has_its_own_threads_and_needs_no_torch():
    run(
        SETUP
        + """
import sys
kvattn.set_num_threads(1)
before, alone = threads(), work()
assert threads() == before
kvattn.set_num_threads(3)
assert (work() == alone).all() and threads() == before + 2
assert "torch" not in sys.modules
"""
    )


@pytest.mark.parametrize("imports", ["import torch" + SETUP, SETUP + "import torch"])
def test_it_runs_on_torchs_threads(imports):
    run(
        imports
        + """
torch.set_num_threads(3)
before = threads()
work()
assert kvattn.get_num_threads() == 3 and threads() == before + 2
torch.ones(1 << 22).exp()
assert threads() == before + 2
"""
    )


# Shows a process a /proc of the test's own, as far as it is read through fopen.
OTHER_PROC = r"""
#include <dlfcn.h>
#include <string.h>
#define REDIRECT(name) extern "C" void* name(const char* path, const char* mode) { \
  if (strcmp(path, "/proc/self/cgroup") == 0) path = "cgroup"; \
  if (strcmp(path, "/proc/self/mountinfo") == 0) path = "mountinfo"; \
  return ((decltype(&name))dlsym(RTLD_NEXT, #name))(path, mode); }
REDIRECT(fopen)
REDIRECT(fopen64)
"""


def test_the_default_follows_the_cpu_quota(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("LD_PRELOAD", build_library(tmp_path / "proc.so", OTHER_PROC))
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    (tmp_path / "cgroup").write_text("0::/pod/job\n")
    (tmp_path / "mountinfo").write_text("30 21 0:26 / . rw - cgroup2 cgroup2 rw\n")
    (tmp_path / "pod").mkdir()
    (tmp_path / "pod" / "cpu.max").write_text("150000 100000\n")
    run(
        "import os; os.sched_getaffinity = lambda _: range(64)"
        + SETUP
        + """
assert kvattn.get_num_threads() == 2
import torch
torch.set_num_threads(64)
before = threads()
work()
assert kvattn.get_num_threads() == 2 and threads() == before + 1
kvattn.set_num_threads(5)
assert kvattn.get_num_threads() == 5
"""
    )
    monkeypatch.setenv("OMP_NUM_THREADS", "3")
    run(SETUP + "assert kvattn.get_num_threads() == 3")


def test_python_exits_while_a_daemon_thread_attends():
    run(
        SETUP
        + """
def forever():
    while True:
        kvattn.attend(kvattn.View(k[:8], k[:8]), 0, k[:1])
for _ in range(3):
    threading.Thread(target=forever, daemon=True).start()
work()
"""
    )


def test_attention_releases_the_gil():
    k, out = normal(2048, 4, 64), np.full((2048, 4, 64), np.nan, np.float32)
    worker = threading.Thread(target=lambda: kvattn.attend(kvattn.View(k, k), 0, k, out=out))
    saw_a_part = False
    worker.start()
    while worker.is_alive():
        saw_a_part |= 0 < np.isnan(out[::64, :, 0].copy()).sum() < 128
        time.sleep(0.001)
    assert saw_a_part


def test_threads_share_a_cache():
    cache = kvattn.PagedCache("kv_cache_precision=u8", heads=2, key_dim=32, pages=2)
    keys, ones = normal(64, 2, 32), np.ones((64, 2, 32), np.float32)
    cache.create(0)
    cache.append(0, keys, ones)

    def write():
        for _ in range(200):
            cache.grow(cache.pages + 2)
            cache.append(0, keys, ones)
            cache.append(0, keys, ones)
            cache.erase(0, 0, 64)
            cache.shrink()

    def read():
        for _ in range(200):
            np.testing.assert_allclose(kvattn.attend(cache, 0, keys[:2]), 1, atol=1e-3)
            assert cache.clone().length(0) % 64 == 0 and len(cache.read()[0]) % 64 == 0

    with ThreadPoolExecutor(3) as pool:
        for job in [pool.submit(each) for each in (write, read, read)]:
            job.result()
    assert cache.length(0) == 64 + 200 * 64
