"""The engine's one interface to swapped caches and the disk tier, whether or not it has a disk."""

import contextlib
from collections.abc import Iterator

from ..config import EngineConfig
from ..execution.caches import DeviceCaches
from ..execution.drafting.head_cache import HeadCache
from ..execution.kept_scores import KeptScores
from ..scheduling.cache.tables import BlockTables
from ..scheduling.scheduler import Scheduler
from ..scheduling.sequence import Sequence, Span
from .directory import Directory
from .disk import DiskTier
from .snapshots import SnapshotStore


class Offload:
    def __init__(
        self,
        caches: DeviceCaches,
        head: HeadCache | None,
        tables: BlockTables,
        scores: KeptScores,
        config: EngineConfig,
        directory: Directory | None,
    ) -> None:
        swap_bytes = config.swap_space * 2**30 if config.preemption_mode == "swap" else 0
        self.snapshots = SnapshotStore(caches, head, config.block_size, swap_bytes)
        self.disk = directory and DiskTier(directory, caches, head, tables, self.snapshots, scores)

    def identify(self, fingerprint: str, cache_identity: str) -> None:
        """Name the weights that snapshots and disk entries come from, and must come from."""
        self.snapshots.fingerprint = fingerprint
        if self.disk:
            self.disk.identity = cache_identity

    def read_ahead(self, scheduler: Scheduler) -> set[Sequence]:
        """Start disk reads for waiting sequences. Returns the sequences that must not start yet."""
        if not self.disk:
            return set()
        waiting = [seq for seq, _ in scheduler.next_waiting(scheduler.max_seqs)]
        return self.disk.read_ahead(waiting, may_block=not scheduler.running)

    def landed(self, span: Span) -> None:
        if self.disk:
            self.disk.write_behind(span)

    def release(self, seq: Sequence) -> None:
        if self.disk:
            self.disk.release(seq)

    def stats(self) -> dict[str, int]:
        """The fields of `Stats` that describe offloading."""
        hits, size = (self.disk.hits, self.disk.directory.bytes) if self.disk else (0, 0)
        return {"swap_bytes": self.snapshots.bytes, "disk_hits": hits, "disk_bytes": size}

    def flush(self) -> None:
        """Wait until every pending write is on the disk."""
        if self.disk:
            self.disk.writer.flush()

    @contextlib.contextmanager
    def without_disk(self) -> Iterator[None]:
        disk, self.disk = self.disk, None
        try:
            yield
        finally:
            self.disk = disk

    def close(self) -> None:
        if self.disk:
            self.disk.close()
