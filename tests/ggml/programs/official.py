"""A llama.cpp that loads its backends as official builds do, with -Bsymbolic-functions."""

import shutil
from pathlib import Path

from running import PROGRAMS

ENVIRONMENT = PROGRAMS / "llama-rpc"


def copy_official(folder: Path) -> Path:
    """Puts its libraries and its RPC server in one folder, as in a release."""
    (packages,) = ENVIRONMENT.glob("lib/python3*/site-packages")
    folder.mkdir()
    for file in [*packages.glob("llama_cpp/lib/*.so*"), *packages.glob("bin/*rpc-server")]:
        shutil.copy(file, folder)
    return folder


def completion(folder: Path, model: Path, *ports: int, **settings: object) -> list[object]:
    """A command that completes a sentence, with the RPC servers at those ports of loopback."""
    program = f"""if True:
        import ctypes, llama_cpp
        ggml = ctypes.CDLL({f"{folder}/libllama.so"!r})  # and the libraries that it needs
        ggml.ggml_backend_load_all_from_path({bytes(folder)!r})
        add_server = ctypes.CDLL({f"{folder}/libggml-rpc.so"!r}).ggml_backend_rpc_add_server
        add_server.restype = ctypes.c_void_p
        for port in {ports}:
            ggml.ggml_backend_register(ctypes.c_void_p(add_server(b"127.0.0.1:%d" % port)))
        model = llama_cpp.Llama(
            {str(model)!r}, flash_attn=True, verbose=False, n_threads=2, **{settings}
        )
        print(model("The capital of France is", max_tokens=8, temperature=0)["choices"][0]["text"])
    """
    paths = [f"LLAMA_CPP_LIB_PATH={folder}", f"LD_LIBRARY_PATH={folder}"]
    return ["env", *paths, ENVIRONMENT / "bin/python", "-c", program]
