"""conda-forge's ollama, on loopback, with both of its engines."""

import shutil

import pytest

from running import BUILD, DROP_IN, PRELOAD, PROGRAMS, assert_taken, kvattn_lines, run
from servers import ask, free_port, serving


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    """It has a copy of ollama, as that looks for its libraries beside itself."""
    home = tmp_path_factory.mktemp("ollama")
    shutil.copytree(BUILD / "ggml/lib/ollama", home / "lib/ollama", symlinks=True)
    for runtime in ("libstdc++.so.6", "libgcc_s.so.1"):  # newer than the system's may be
        (home / "lib" / runtime).symlink_to(PROGRAMS / "llama/lib" / runtime)
    (home / "bin").mkdir()
    shutil.copy(BUILD / "ggml/bin/ollama", home / "bin")
    yield home
    shutil.rmtree(home)


def generate(home, model, engine, *launcher):
    """Returns the server's log."""
    port = free_port()
    ollama = ["env", f"HOME={home}", f"OLLAMA_MODELS={home}/models", "OLLAMA_NO_CLOUD=1"]
    ollama += [f"OLLAMA_HOST=127.0.0.1:{port}", f"OLLAMA_NEW_ENGINE={int(engine == 'ollama')}"]
    ollama += ["OLLAMA_FLASH_ATTENTION=1", *launcher, home / "bin/ollama"]
    with serving([*ollama, "serve"], home / "log", lambda: ask(port, "api/version")):
        if not ask(port, "api/tags")["models"]:
            (home / "Modelfile").write_text(f"FROM {model}\n")
            run(*ollama, "create", "smollm", "-f", home / "Modelfile")
        request = {"model": "smollm", "prompt": "The capital of France is", "raw": True}
        request["options"] = {"temperature": 0, "num_predict": 4, "num_ctx": 256, "num_thread": 2}
        assert "Paris" in ask(port, "api/generate", request | {"stream": False})["response"]
    log = (home / "log").read_text(errors="replace")
    assert ("llama_context" in log) == (engine == "llama.cpp")
    return log


@pytest.mark.parametrize("engine", ["llama.cpp", "ollama"])
def test_the_file_works_until_it_is_deleted(home, smollm, engine):
    file = home / "lib/ollama" / DROP_IN.name
    shutil.copy(DROP_IN, file)
    try:
        assert_taken(generate(home, smollm, engine))
    finally:
        file.unlink()
    assert not kvattn_lines(generate(home, smollm, engine))


@pytest.mark.parametrize("engine", ["llama.cpp", "ollama"])
def test_the_launcher_works(home, smollm, engine):
    assert_taken(generate(home, smollm, engine, PRELOAD))
