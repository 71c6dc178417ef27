"""The adapters that an engine has loaded, by the digests of their numbers."""

import os
from collections import deque
from collections.abc import Mapping
from typing import NamedTuple
from weakref import WeakValueDictionary

from ..backends.base import Backend
from ..backends.specs import Adapter
from ..checkpoints.files import Files
from ..config import EngineConfig
from ..util import checks
from ..util.errors import RequestError
from ..weights.ledger import Ledger
from ..weights.lora import Factors, bind_adapter, read_adapter

MAX_IDLE_ADAPTERS = 2  # kept so that the next call need not pack them again


class LoadedAdapter(NamedTuple):
    digest: bytes
    adapter: Adapter


class Adapters:
    """The loaded adapters. An adapter is freed when no name, sequence or caller refers to it."""

    def __init__(self, ledger: Ledger, backend: Backend, config: EngineConfig) -> None:
        self._ledger, self._backend, self._config = ledger, backend, config
        self.by_digest = WeakValueDictionary[bytes, Adapter]()
        self.held: dict[str | None, Adapter] = {}  # keyed by name; None is the default adapter
        self._recent = deque[Adapter](maxlen=MAX_IDLE_ADAPTERS)

    def read(self, path: str | os.PathLike[str] | Files) -> LoadedAdapter:
        """Load an adapter from its files.

        They are read on every call, since a trainer may save new numbers under an old path.
        """
        if not isinstance(path, Files):
            path = Files(path, download_dir=self._config.download_dir)
        return self.load(read_adapter(path, self._ledger))

    def load(self, factors: Mapping[str, Factors]) -> LoadedAdapter:
        terms, digest = bind_adapter(self._ledger, factors)
        rank = max(len(term.down) for term in terms)
        checks.integer("the adapter's rank (max_lora_rank)", rank, 1, self._config.max_lora_rank)
        if (adapter := self.by_digest.get(digest)) is None:
            adapter = self.by_digest[digest] = self._backend.adapter(terms)
            self._recent.append(adapter)
        return LoadedAdapter(digest, adapter)

    def find(self, digest: bytes | None) -> Adapter | None:
        if digest is None:
            return None
        if (adapter := self.by_digest.get(digest)) is None:
            raise RequestError("the request's adapter has just been unloaded")
        return adapter
