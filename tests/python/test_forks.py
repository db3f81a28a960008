"""A forked child can go on, whatever its parent was doing."""

import subprocess

import pytest

from programs import SETUP, build_library, run

FORK = """
import signal, warnings
warnings.simplefilter("ignore", DeprecationWarning)
def in_child(check):
    if (child := os.fork()) == 0:
        signal.alarm(60)
        os._exit(0 if check() else 1)
    assert os.waitpid(child, 0)[1] == 0
"""


def test_a_child_gets_new_threads():
    run(
        SETUP
        + FORK
        + """
kvattn.set_num_threads(2)
parents = work()
in_child(lambda: (work() == parents).all() and threads() == 2)
"""
    )


def test_a_child_gets_a_whole_cache_while_other_threads_use_it():
    run(
        "import os; os.register_at_fork(before=lambda: cache.length(0))"
        + SETUP
        + FORK
        + """
cache = kvattn.PagedCache("kv_cache_precision=u8", heads=4, key_dim=64, pages=80)
cache.create(0)
cache.append(0, k[:512], k[:512])
is_done = False
def read():
    while not is_done:
        kvattn.attend(cache, 0, k[:64])
def write():
    while not is_done:
        cache.append(0, k[:2048], k[:2048])
        cache.truncate(0, 512)
def check():
    held = cache.length(0) in (512, 2560) and cache.free_pages == 80 - cache.pages_held(0)
    cache.truncate(0, 512)
    return held and (kvattn.attend(cache, 0, k[:4]) == right).all()
right = kvattn.attend(cache, 0, k[:4])
others = [threading.Thread(target=each, daemon=True) for each in (read, read, write)]
for thread in others:
    thread.start()
for _ in range(20):
    in_child(check)
is_done = True
for thread in others:
    thread.join()
"""
    )


def test_a_child_attends_after_torchs_threads_were_used():
    run(
        "import torch; torch.set_num_threads(2)"
        + SETUP
        + FORK
        + """
parents = work()
in_child(lambda: (work() == parents).all() and torch.ones(1 << 20).exp().sum() > 0)
"""
    )


# As much of torch as kvattn's threads look at. torch's wheels on PyPI use GNU's runtime.
TORCH_ON_GOMP = """
import ctypes, sys, types
gomp = ctypes.CDLL({gomp!r}, ctypes.RTLD_GLOBAL)
library = ctypes.CDLL({library!r})
torch = sys.modules["torch"] = types.ModuleType("torch")
torch.Tensor, torch.to_dlpack, torch.get_num_threads = type("Tensor", (), {{}}), None, lambda: 2
torch._C = types.SimpleNamespace(__file__={library!r})
"""
TEAM = """
extern "C" int team_size() {
  int size = 0;
#pragma omp parallel num_threads(2) reduction(+ : size)
  size = 1;
  return size;
}
"""
CANNOT_PAUSE = 'extern "C" int omp_pause_resource_all(int) { return -1; }'


@pytest.mark.parametrize("can_pause", [True, False])
def test_a_child_attends_after_a_call_on_libgomp(tmp_path, monkeypatch, can_pause):
    monkeypatch.setenv("CXX", "g++")
    gomp = subprocess.check_output(["g++", "-print-file-name=libgomp.so.1"], text=True).strip()
    source = TEAM if can_pause else TEAM + CANNOT_PAUSE
    library = build_library(tmp_path / "torch.so", source, "-fopenmp")
    run(
        TORCH_ON_GOMP.format(gomp=gomp, library=library)
        + SETUP
        + FORK
        + f"""
parents = work()
assert library.team_size() == 2 and not hasattr(library, "__kmpc_fork_call")
def check():
    is_right = (work() == parents).all() and threads() == 2
    in_child(lambda: (work() == parents).all())
    return is_right and (not {can_pause} or library.team_size() == 2)
in_child(check)
assert (work() == parents).all()
"""
    )
