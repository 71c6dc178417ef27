"""Keeps an engine process supplied with the adapters that requests name by their folders."""

import os
from collections import OrderedDict
from pathlib import Path
from typing import Any

from ..params import LoRARequest
from ..util import checks
from .client import EngineClient
from .messages import Command

MAX_UNLISTED = 8  # how many adapters stay loaded though nobody has added them


class AdapterFolders:
    """Calls must not overlap. A folder is read again once its files have changed."""

    def __init__(self, engine: EngineClient) -> None:
        self._engine = engine
        self._stamps = OrderedDict[str, object]()  # by folder, from the least recently used
        self.added: dict[int, str] = {}  # folders by the adapter's id

    async def load(self, request: Any) -> bytes:
        """Load a request's adapter if need be, and return its digest."""
        if not isinstance(request, LoRARequest):
            checks.refuse("lora_request", "a LoRARequest", request)
        folder = _folder_of(request)
        if self._stamps.get(folder) != (stamp := _stamp(folder)):
            await self._engine.command(Command("load_adapter", (_name(folder), folder)))
            self._stamps[folder] = stamp
        self._stamps.move_to_end(folder)
        unlisted = [x for x in self._stamps if x not in self.added.values()]
        for oldest in unlisted[:-MAX_UNLISTED]:
            await self._unload(oldest)
        return self._engine.info.named_adapters[_name(folder)].digest

    async def add(self, request: LoRARequest) -> None:
        await self.load(request)
        self.added[request.lora_int_id] = _folder_of(request)

    async def remove(self, lora_id: int) -> bool:
        folder = self.added.pop(lora_id, None)
        if folder and folder not in self.added.values():
            await self._unload(folder)
        return bool(folder)

    async def _unload(self, folder: str) -> None:
        del self._stamps[folder]
        await self._engine.command(Command("unload_adapter", (_name(folder),)))


def _folder_of(request: LoRARequest) -> str:
    """An absolute path, since this process may have changed its directory; or else a Hub id."""
    path = os.path.expanduser(request.lora_path)
    return os.path.abspath(path) if os.path.isdir(path) else path


def _name(folder: str) -> str:
    return f"folder {folder}"


def _stamp(folder: str) -> object:
    states = {path.name: path.stat() for path in Path(folder).glob("adapter_*")}
    return {name: (x.st_ino, x.st_size, x.st_ctime_ns) for name, x in states.items()}
