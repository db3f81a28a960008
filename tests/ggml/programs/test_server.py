"""llama-server, on loopback."""

import json
import socket
import subprocess
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor

import pytest

from running import PRELOAD, PROGRAMS, TEXT, assert_taken

SLOT_TOKENS = 256
WORDS = ["apple", "river", "seven"]


class Server:
    def __init__(self, port):
        self.address = f"http://127.0.0.1:{port}"
        self.opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def is_ready(self):
        try:
            return self.opener.open(f"{self.address}/health", timeout=5).status == 200
        except OSError:
            return False

    def complete(self, prompt, tokens, **more):
        body = json.dumps({"prompt": prompt, "n_predict": tokens, "temperature": 0, **more})
        return json.load(self.opener.open(f"{self.address}/completion", body.encode(), timeout=300))


@pytest.fixture(scope="module", params=["--kv-unified", "--no-kv-unified"])
def server(request, smollm, tmp_path_factory):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = [PRELOAD, PROGRAMS / "llama/bin/llama-server", "-m", smollm, request.param]
    command += ["--host", "127.0.0.1", "--port", port, "-np", 3, "-c", 3 * SLOT_TOKENS]
    command += ["-ctk", "q8_0", "-ctv", "q8_0", "--context-shift"]
    log = tmp_path_factory.mktemp("server") / "log"
    with log.open("w") as file:
        process = subprocess.Popen(list(map(str, command)), stdout=file, stderr=file)
    try:
        server, deadline = Server(port), time.monotonic() + 120
        while not server.is_ready():
            assert process.poll() is None and time.monotonic() < deadline, log.read_text()
            time.sleep(0.2)
        yield server
    finally:
        process.terminate()
        status = process.wait(60)
    assert status == 0
    assert_taken(log.read_text(errors="replace"))


def repeating(word, times=20):
    return f"The word is {word}. " * times + "The word is"


def test_parallel_requests_each_see_their_own_prompt(server):
    with ThreadPoolExecutor(len(WORDS)) as pool:
        answers = list(pool.map(lambda word: server.complete(repeating(word), 10), WORDS))
    assert len({answer["id_slot"] for answer in answers}) > 1
    for word, answer in zip(WORDS, answers, strict=True):
        assert answer["content"] == f" {word}. The word is" * 2


def test_a_prompt_is_reused(server):
    prompt = TEXT.read_text()[1000:1400] + repeating("house", 8)
    first = server.complete(prompt, 5, id_slot=0)
    again = server.complete(prompt, 5, id_slot=0)
    assert again["timings"]["prompt_n"] < first["timings"]["prompt_n"] / 10
    assert again["content"] == first["content"] == " house. The word is"


def test_a_full_context_shifts_and_goes_on(server):
    room = json.load(server.opener.open(f"{server.address}/slots"))[0]["n_ctx"]
    answer = server.complete(repeating("green", room // 5 - 3), 30, id_slot=1)
    assert answer["truncated"]
    assert answer["content"] == " green. The word is" * 6
