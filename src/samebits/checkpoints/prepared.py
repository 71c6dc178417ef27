"""The folder of prepared files: models' weights as the CPU's kernels read them, ready to map.

A file is MAGIC on a page of its own, extents, a manifest in JSON, and then the manifest's length
and checksum. It is written under another name and then renamed, so nobody sees half of one.
"""

import contextlib
import fcntl
import json
import logging
import os
import shutil
import struct
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import xxhash

from ..util.checked_file import PAGE
from ..util.files import cache_folder
from ..util.units import gib

log = logging.getLogger(__name__)

MAGIC = b"samebits-prepared-1\n"
SUFFIX, DRAFT_SUFFIX = ".prepared", ".preparing"
TRAILER = struct.Struct("<Q16s")
MAX_MANIFEST_BYTES = 1 << 28
DEFAULT_LIMIT = 64 << 30
SPARE_DISK = 1 << 30  # what preparing leaves free

Manifest = dict[str, Any]


class PreparedFile(NamedTuple):
    path: Path
    bytes: int
    last_used: float
    model: str  # as the user named it; or the file's own name, if its manifest is unreadable
    source: str  # the model's folder or file
    options: dict[str, Any]


def read_manifest(descriptor: int) -> Manifest | None:
    """A file's manifest, or None if the file is cut, damaged or of another version."""
    size = os.fstat(descriptor).st_size - TRAILER.size
    if size < PAGE or os.pread(descriptor, len(MAGIC), 0) != MAGIC:
        return None
    length, checksum = TRAILER.unpack(os.pread(descriptor, TRAILER.size, size))
    if length > min(size, MAX_MANIFEST_BYTES):
        return None
    text = os.pread(descriptor, length, size - length)
    if xxhash.xxh3_128_digest(text) != checksum:
        return None
    manifest: Manifest = json.loads(text)
    return manifest if manifest["end"] == size - length else None


def write_manifest(file: BinaryIO, manifest: Manifest) -> None:
    text = json.dumps(manifest | {"end": file.tell()}).encode()
    file.write(text + TRAILER.pack(len(text), xxhash.xxh3_128_digest(text)))


class PreparedFolder:
    def __init__(self, folder: str | None = None, limit: int | None = None) -> None:
        self.path = Path(folder).expanduser() if folder else cache_folder() / "prepared"
        self._limit = limit

    def path_of(self, name: str) -> Path:
        return self.path / f"{name}{SUFFIX}"

    def all(self) -> list[PreparedFile]:
        """The files, starting with the one that was used longest ago."""
        found = []
        for path in self.path.glob(f"*{SUFFIX}"):
            with contextlib.suppress(FileNotFoundError), path.open("rb") as file:
                status, manifest = os.fstat(file.fileno()), read_manifest(file.fileno()) or {}
                model, source = (manifest.get(key, path.name) for key in ("model", "source"))
                # Reading a file may count as an access, so its time is put back.
                _set_last_use(file.fileno(), status.st_atime_ns)
                options = manifest.get("options", {})
                found.append(
                    PreparedFile(path, status.st_size, status.st_atime, model, source, options)
                )
        return sorted(found, key=lambda file: file.last_used)

    def open(self, name: str) -> int:
        """The descriptor of a file, which now counts as the latest used."""
        descriptor = os.open(self.path_of(name), os.O_RDONLY)
        _set_last_use(descriptor, time.time_ns())
        return descriptor

    @contextlib.contextmanager
    def writing(self, name: str, size: int) -> Iterator[BinaryIO | None]:
        """A new file of about `size` bytes, for extents and then `write_manifest`.

        If another process has made the file, or is making it, this waits for that and gives None.
        """
        self.path.mkdir(0o700, parents=True, exist_ok=True)
        draft = self.path / f"{name}{DRAFT_SUFFIX}"
        with open(os.open(draft, os.O_RDWR | os.O_CREAT, 0o600), "r+b") as file:
            if not _lock(file):
                log.info("Waiting for another process that is preparing this model")
                fcntl.flock(file, fcntl.LOCK_EX)
            if not (draft.exists() and os.path.samestat(draft.stat(), os.fstat(file.fileno()))):
                yield None
                return
            if self.path_of(name).exists():
                draft.unlink()
                yield None
                return
            try:
                file.truncate(0)
                self._make_room(size)
                file.truncate(size)  # so that other processes count it
                file.write(MAGIC.ljust(PAGE, b"\0"))
                yield file
                file.truncate()
                os.fsync(file.fileno())
                os.fchmod(file.fileno(), 0o400)
                draft.replace(self.path_of(name))
            except BaseException:
                draft.unlink(missing_ok=True)
                raise

    def _make_room(self, size: int) -> None:
        """Delete abandoned drafts, and the files that were used longest ago, until `size` fits."""
        limit, in_progress = self._limit or max(DEFAULT_LIMIT, size), 0
        for draft in self.path.glob(f"*{DRAFT_SUFFIX}"):
            with contextlib.suppress(FileNotFoundError), draft.open("rb") as file:
                if (length := os.fstat(file.fileno()).st_size) and _lock(file):
                    draft.unlink()
                else:
                    in_progress += length
        if size > limit:
            raise ValueError(
                f"the prepared file takes {gib(size)}, but prepared_dir_bytes is {gib(limit)}"
            )
        files, free = self.all(), shutil.disk_usage(self.path).free - SPARE_DISK
        held = sum(file.bytes for file in files)
        if size > free + held:
            raise ValueError(
                f"the prepared file takes {gib(size)}, but the disk of {self.path} has room for "
                f"only {gib(max(free + held, 0))}; prepared_dir names another folder"
            )
        for old in files:
            if size > min(limit - in_progress - held, free):
                log.warning("Deleting the prepared file of %s, to make room", old.model)
                old.path.unlink(missing_ok=True)
                held, free = held - old.bytes, free + old.bytes


def _lock(file: BinaryIO) -> bool:
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def _set_last_use(descriptor: int, nanoseconds: int) -> None:
    """Set the time of access. That of the last change stays, since running engines watch it."""
    with contextlib.suppress(OSError):  # the folder may be read-only
        os.utime(descriptor, ns=(nanoseconds, os.fstat(descriptor).st_mtime_ns))
