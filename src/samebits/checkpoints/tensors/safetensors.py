"""Finds the tensors in a safetensors file."""

import json
from pathlib import Path

from safetensors import SafetensorError, safe_open

from .base import TensorEntry


def read_entries(path: Path) -> dict[str, TensorEntry]:
    """Each tensor's location.

    The library validates the file, but would map the tensors, so only offsets are kept.
    """
    try:
        with safe_open(path, "numpy") as checked, path.open("rb") as file:
            header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
            entries = {name: header[name] for name in checked.keys()}  # noqa: SIM118 (not a dict)
            return {
                name: TensorEntry(
                    path, file.tell() + x["data_offsets"][0], x["dtype"], tuple(x["shape"])
                )
                for name, x in entries.items()
            }
    except (SafetensorError, OSError) as error:
        raise ValueError(f"the weights file {path} is truncated or damaged: {error}") from None
