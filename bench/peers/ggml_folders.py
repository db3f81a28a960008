"""Finds the headers and libraries of a built ggml, and compiles side_ggml.cpp against them."""

import json
import os
import re
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

SOURCES = [Path(__file__).with_name(name) for name in ("side_ggml.cpp", "native.hpp")]

# Within an installation, or a checkout of ggml or llama.cpp that was built in build/.
HEADER_FOLDERS = ["include", "ggml/include"]
LIBRARY_FOLDERS = ["lib", "lib64", "build/bin", "build/src", "build/ggml/src"]


class FolderError(Exception):
    """A folder holds no ggml that can be used."""


@dataclass(frozen=True)
class GgmlFolder:
    name: str
    version: str
    headers: Path
    libraries: list[Path]
    is_old: bool  # it has no ggml-cpu.h, and one library, as ik_llama.cpp does


def find(folder: Path, places: list[str], files: list[str]) -> Path:
    for place in places:
        if all((folder / place / file).is_file() for file in files):
            return folder / place
    raise FolderError(f"'{folder}' has no {' and '.join(files)} in any of: {', '.join(places)}")


def parse_folder(text: str) -> GgmlFolder:
    """Takes NAME=FOLDER or NAME@VERSION=FOLDER."""
    match = re.fullmatch(r"([\w.+-]+)(?:@([^=]+))?=(.+)", text)
    if not match:
        raise FolderError(f"'{text}' is not NAME=FOLDER, with a name of letters, digits and ._+-")
    folder = Path(match[3]).expanduser().resolve()
    if not folder.is_dir():
        raise FolderError(f"there is no folder '{folder}'")
    headers = find(folder, HEADER_FOLDERS, ["ggml.h"])
    is_old = not (headers / "ggml-cpu.h").is_file()
    files = ["libggml.so"] if is_old else ["libggml-cpu.so", "libggml-base.so"]
    libraries = find(folder, LIBRARY_FOLDERS, files)
    return GgmlFolder(match[1], match[2] or "", headers, [libraries / f for f in files], is_old)


def side_version(name: str, output: Path) -> str:
    """The version that `build_side` was given."""
    return str(json.loads((output / f"side_{name}.json").read_text())["version"])


def build_side(folder: GgmlFolder, output: Path) -> None:
    """Makes side_NAME.so in `output`, unless that is up to date."""
    library = output / f"side_{folder.name}.so"
    command = [os.environ.get("CXX", "g++"), "-std=c++20", "-O2", "-shared", "-fPIC"]
    command += ["-DKVATTN_OLD_GGML"] if folder.is_old else []
    command += ["-isystem", str(folder.headers), str(SOURCES[0]), *map(str, folder.libraries)]
    command += [f"-Wl,-rpath,{folder.libraries[0].parent}", "-Wl,-z,defs", "-o", str(library)]
    inputs = [*SOURCES, *folder.headers.glob("*.h"), *folder.libraries]
    changed = max(file.stat().st_mtime_ns for file in inputs)
    recipe = json.dumps({"version": folder.version, "command": command, "changed": changed})
    stamp = library.with_suffix(".json")
    if library.is_file() and stamp.is_file() and stamp.read_text() == recipe:
        return
    print(f"kvattn: building {library}", file=sys.stderr)
    stamp.unlink(missing_ok=True)
    if subprocess.run(command).returncode != 0:
        raise FolderError(f"{SOURCES[0].name} does not compile with the ggml in '{folder.headers}'")
    stamp.write_text(recipe)
