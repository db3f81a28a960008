import pytest

from convert_llama import convert_llama
from running import BUILD


@pytest.fixture(scope="session")
def smollm(tmp_path_factory):
    path = tmp_path_factory.mktemp("smollm") / "model.gguf"
    convert_llama(BUILD / "models/HuggingFaceTB/SmolLM2-135M-Instruct", path)
    yield path
    path.unlink()


@pytest.fixture(autouse=True)
def default_log(monkeypatch):
    monkeypatch.delenv("KVATTN_GGML_LOG", raising=False)
