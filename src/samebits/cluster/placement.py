"""Chooses the replica for a prompt: the one that has seen most of it, unless that one
is too busy.
"""

import bisect
import contextlib
import random
import threading
from array import array
from collections import Counter, OrderedDict
from collections.abc import Collection, Iterator
from dataclasses import dataclass

from ..intake.checked import Checked
from ..scheduling.cache.keys import block_keys, key_root
from ..scheduling.sequence import tile_digests

MAX_BLOCKS = 1 << 15  # block keys remembered for one replica


@dataclass
class _Prompt:
    keys: list[bytes]  # the keys of its full blocks
    replica: str | None = None


class Placement:
    """Tracks which prompts were sent to which replica, since replicas' own reports would be seconds
    old. The ingress and Ray's router call it from different threads.
    """

    def __init__(self, block_size: int, num_blocks: int, num_loops: int = 1) -> None:
        """If `num_blocks` is 0, placement goes by load alone."""
        self._block_size, self._capacity = block_size, min(num_blocks, MAX_BLOCKS)
        self._num_loops = num_loops
        self._seen: dict[str, OrderedDict[bytes, None]] = {}  # least recently used first
        self._open: dict[str, _Prompt] = {}
        self._load: Counter[str | None] = Counter()
        self._lock = threading.Lock()

    @contextlib.contextmanager
    def holding(self, job: str, request: Checked) -> Iterator[None]:
        """A context in which a job can be placed. Once placed, the job counts as load."""
        tokens = array("i", request.tokens[: self._capacity * self._block_size])
        depths = array("i", [self._num_loops]) * len(tokens)
        root, tiles = key_root(request.cache_salt, request.adapter), tile_digests(request.tiles)
        keys = block_keys(root, tokens, depths, tiles, self._block_size)
        self._open[job] = _Prompt(list(keys))
        try:
            yield
        finally:
            with self._lock:
                self._move(self._open.pop(job), None)

    def rank(self, job: str, replicas: Collection[str]) -> list[str]:
        """The replicas for a job, best first.

        The job is placed on the best at once, so that a burst spreads out.
        """
        with self._lock:
            prompt = self._open.get(job) or _Prompt([])  # its client may just have left
            self._move(prompt, None)
            self._seen = {name: self._seen.get(name) or OrderedDict() for name in replicas}
            least = min(self._load[name] for name in replicas)
            limit = least + max(2, least // 4)

            def badness(name: str) -> tuple[int, int, float]:
                seen, load = self._seen[name], self._load[name]
                held = bisect.bisect_left(prompt.keys, True, key=lambda key: key not in seen)
                return -held if load < limit else 0, load, random.random()

            ranked = sorted(replicas, key=badness)
        self.place(job, ranked[0])
        return ranked

    def place(self, job: str, replica: str) -> None:
        with self._lock:
            if (prompt := self._open.get(job)) and prompt.replica != replica:
                self._move(prompt, replica)
                seen = self._seen.setdefault(replica, OrderedDict())
                # As in the engine, a prefix's start is evicted last.
                for key in reversed(prompt.keys):
                    seen[key] = None
                    seen.move_to_end(key)
                while len(seen) > self._capacity:
                    seen.popitem(last=False)

    def _move(self, prompt: _Prompt, replica: str | None) -> None:
        if prompt.replica:
            self._load[prompt.replica] -= 1
        if replica:
            self._load[replica] += 1
        prompt.replica = replica
