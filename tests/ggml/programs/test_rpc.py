"""Two RPC servers and their client, on loopback. All have the dropped-in file."""

import shutil
import socket
from contextlib import ExitStack

import pytest

from official import completion, copy_official
from running import DROP_IN, TAKEN, kvattn_lines, run
from servers import free_port, serving

NONE_SEEN = "kvattn: has seen no attention in this process"


@pytest.mark.parametrize(
    "settings, on_client, on_servers",
    [
        ({"n_gpu_layers": 99}, NONE_SEEN, TAKEN),
        ({"n_gpu_layers": 20}, TAKEN, TAKEN),
        ({"n_gpu_layers": 99, "offload_kqv": False}, NONE_SEEN, TAKEN),
        ({"n_gpu_layers": 99, "offload_kqv": False, "type_k": 8, "type_v": 8}, TAKEN, NONE_SEEN),
    ],
    ids=["all layers", "some layers", "nkvo in f16", "nkvo in q8_0"],
)
def test_each_process_says_what_it_takes(tmp_path, smollm, settings, on_client, on_servers):
    folder = copy_official(tmp_path / "llama")
    stock = run(*completion(folder, smollm, **{k: settings[k] for k in settings if "type" in k}))
    shutil.copy(DROP_IN, folder)
    ports = []
    with ExitStack() as servers:
        for _ in range(2):
            ports.append(free_port())
            command = ["env", f"LD_LIBRARY_PATH={folder}", folder / "ggml-rpc-server"]
            command += ["--host", "127.0.0.1", "--port", ports[-1], "--threads", 1]
            servers.enter_context(
                serving(
                    command,
                    tmp_path / f"{ports[-1]}.log",
                    lambda: socket.create_connection(("127.0.0.1", ports[-1])).close(),
                )
            )
        client = run(*completion(folder, smollm, *ports, **settings))
    assert "Paris" in client.stdout and client.stdout == stock.stdout
    (line,) = kvattn_lines(client.stderr)
    assert line.startswith(on_client)
    for port in ports:
        (line,) = kvattn_lines((tmp_path / f"{port}.log").read_text())
        assert line.startswith(on_servers)
