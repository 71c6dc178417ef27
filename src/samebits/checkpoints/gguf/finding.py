"""Finds a GGUF file and its parts, in a folder or on the Hub."""

import os
import re
from pathlib import Path

from ..files import Files
from .parts import names_of_type

MAGIC = b"GGUF"


def find_named_file(
    model: object, revision: str | None, download_dir: str | None
) -> tuple[Files, str] | None:
    """The folder and file of a GGUF model named as a path, `repo:QUANT` or `repo/name.gguf`, or
    None. A folder may stand for the repository.
    """
    if not isinstance(model, str | os.PathLike) or (path := Path(model).expanduser()).is_dir():
        return None
    if path.is_file():
        with path.open("rb") as file:
            is_gguf = path.suffix == ".gguf" or file.read(len(MAGIC)) == MAGIC
        return (Files(path.parent, revision), path.name) if is_gguf else None
    name = os.fspath(model)
    match = re.fullmatch(r"(\w[\w.-]*/[\w.-]+)[/:](.+\.gguf)", name)
    if match and not Path(match[1]).is_dir():
        return Files(match[1], revision, download_dir, at_once=[], probe=match[2]), match[2]
    if name.endswith(".gguf"):
        raise ValueError(f"the file {name} does not exist")
    if match := re.fullmatch(r"(.+):([\w.-]+)", name):
        files = Files(match[1], revision, download_dir, at_once=[])
        return files, choose_file(files, match[2])
    return None


def choose_file(files: Files, quantization: str | None = None) -> str:
    """The first part of the only model in a repository, or of the only one of this quantisation
    type.
    """
    names = files.ending_in(".gguf")
    if len(found := names_of_type(names, quantization)) == 1:
        return found[0]
    if not found and not files.is_listed:
        raise ValueError(
            f"the files of {files.name} cannot be listed here; name one as {files.name}/FILE.gguf"
        )
    wanted = f"GGUF file of the type {quantization}" if quantization else "GGUF file"
    listed = ", ".join(found or names_of_type(names)) or "none at all"
    raise ValueError(
        f"{files.name} has {'more than one' if found else 'no'} {wanted}; name one as "
        f"{files.name}:TYPE or {files.name}/FILE. It has: {listed}"
    )
