"""llama-server, on loopback."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from answers import TEXT
from running import PRELOAD, PROGRAMS, assert_taken
from servers import ask, free_port, serving

SLOT_TOKENS = 256
WORDS = ["apple", "river", "seven"]


class Server:
    def __init__(self, port):
        self.port = port

    def complete(self, prompt, tokens, **more):
        body = {"prompt": prompt, "n_predict": tokens, "temperature": 0, **more}
        return ask(self.port, "completion", body)


@pytest.fixture(scope="module", params=["--kv-unified", "--no-kv-unified"])
def server(request, smollm, tmp_path_factory):
    port = free_port()
    command = [PRELOAD, PROGRAMS / "llama/bin/llama-server", "-m", smollm, request.param]
    command += ["--host", "127.0.0.1", "--port", port, "-np", 3, "-c", 3 * SLOT_TOKENS]
    command += ["-ctk", "q8_0", "-ctv", "q8_0", "--context-shift"]
    log = tmp_path_factory.mktemp("server") / "log"
    with serving(command, log, lambda: ask(port, "health")) as process:
        yield Server(port)
    assert process.returncode == 0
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
    room = ask(server.port, "slots")[0]["n_ctx"]
    answer = server.complete(repeating("green", room // 5 - 3), 30, id_slot=1)
    assert answer["truncated"]
    assert answer["content"] == " green. The word is" * 6
