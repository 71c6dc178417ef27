"""Writes a model's prepared file, and builds the model from that file.

A file's name follows from the model and its options. Its stamp follows from the source files and
from the code that lays weights out, so a change to either makes the file stale.
"""

import functools
import json
import logging
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, BinaryIO

import xxhash

from ..backends.cpu.backend import AnyMatrix, CpuBackend
from ..backends.specs import Matrix, MatrixSpec
from ..checkpoints.prepared import Manifest, PreparedFolder, read_manifest, write_manifest
from ..config import EngineConfig
from ..layers.model import Model
from ..util.checked_file import (
    PAGE,
    CheckedFile,
    DamagedFile,
    Extent,
    append_extent,
    delete_if_same,
)
from ..util.units import gib
from ..weights.disk_table import DiskTable
from ..weights.dry import DryWeights, Unloaded
from ..weights.ledger import Binding, Kind, Ledger
from ..weights.loader import Loader, progress_bar
from ..weights.reader import Weights

log = logging.getLogger(__name__)

# The bytes under one checksum: in a table, whose rows are read singly; and in other dense weights.
TABLE_UNIT, UNIT = 64 << 10, 4 << 20
LAYOUT_PACKAGES = ("backends", "checkpoints", "layers", "models", "util", "weights")
CHECKERS = 8  # threads that verify a file


class Preparation:
    def __init__(
        self, loader: Loader[Model], dry: DryWeights, backend: CpuBackend, config: EngineConfig
    ) -> None:
        self._loader, self._dry, self._backend, self._config = loader, dry, backend, config
        self._folder = PreparedFolder(config.prepared_dir, config.prepared_dir_bytes)
        checkpoint, is_dummy = loader.checkpoint, config.load_format == "dummy"
        self._sources = [] if is_dummy else checkpoint.weight_files()
        bindings = [binding for binding, _ in dry.ledger.matrices]
        matrices = [(_described(x), backend.packs(x.spec)) for x in bindings]
        self._name = _hash(
            [os.path.realpath(checkpoint.path), checkpoint.config, is_dummy, matrices]
        )
        self.path = self._folder.path_of(self._name)

    def load(self) -> tuple[Model, Ledger]:
        """The model from its file, which is made first if it is missing, stale or damaged."""
        for _ in range(3):  # another process may make the file, or delete it
            if found := self._open():
                file, manifest = found
                weights = _MappedWeights(
                    self._dry.ledger, self._backend, self._loader.bits, file, manifest
                )
                return self._loader.build(weights), weights.ledger
            self._write()
        raise OSError(f"{self.path} does not keep what is written to it")

    def _open(self) -> tuple[CheckedFile, Manifest] | None:
        try:
            descriptor = self._folder.open(self._name)
        except FileNotFoundError:
            return None
        manifest = read_manifest(descriptor)
        if not manifest or manifest["stamp"] != self._stamp():
            delete_if_same(self.path, descriptor)
            os.close(descriptor)
            cause = "was made from other files, or by another release" if manifest else "is damaged"
            log.warning("%s %s, so it is made again", self.path, cause)
            return None
        file, resident = CheckedFile(self.path, descriptor, not self._backend.pager), []
        for (binding, _), images in zip(
            self._dry.ledger.matrices, manifest["matrices"], strict=True
        ):
            if not self._backend.stays_on_disk(binding.spec):
                resident += [Extent(*extent) for extent, _ in images]
        for extent in resident:
            file.advise("HUGEPAGE", extent.offset, extent.size)
        try:
            with ThreadPoolExecutor(CHECKERS) as pool:
                list(pool.map(lambda extent: file.verify(extent, range(extent.units)), resident))
        except DamagedFile:
            log.warning("%s is damaged, so it is made again", self.path)
            return None
        return file, manifest

    def _write(self) -> None:
        checkpoint, stamp, size = self._loader.checkpoint, self._stamp(), self._dry.bytes
        padding = size // 100 + 8 * PAGE * len(self._dry.ledger.matrices)
        with self._folder.writing(self._name, size + padding) as file:
            if file is None:
                return
            log.info(
                "Preparing %s, which takes %s in %s", checkpoint.name, gib(size), self.path.parent
            )
            with progress_bar("Preparing", size) as bar:
                backend, tensors = self._backend.for_preparing(), self._dry.ledger.tensors
                weights = _WrittenWeights(tensors, backend, self._loader.bits, bar.update, file)
                self._loader.build(weights)
            if stamp != self._stamp():
                raise ValueError(f"the files of {checkpoint.name} changed while they were read")
            given = {
                name: getattr(self._config, name)
                for name in ("quantization", "dtype", "pack_weights")
            }
            manifest = {
                "model": checkpoint.name,
                "source": os.path.realpath(checkpoint.path),
                "options": {k: x for k, x in given.items() if x != getattr(EngineConfig, k)},
                "stamp": stamp,
                "hashes": weights.ledger.hashes,
                "matrices": weights.images,
            }
            write_manifest(file, manifest)

    def _stamp(self) -> str:
        """A hash that any write to a source file changes, even one that puts its time back."""
        statuses = [(os.path.realpath(path), path.stat()) for path in sorted(self._sources)]
        files = [(path, x.st_size, x.st_ino, x.st_mtime_ns, x.st_ctime_ns) for path, x in statuses]
        return _hash([self._name, files, _code_digest()])


class _WrittenWeights(Weights):
    """A reader that makes one matrix at a time, writes it to the file, and drops it."""

    def __init__(
        self,
        tensors: Any,
        backend: CpuBackend,
        bits: int | None,
        progress: Callable[[int], object],
        file: BinaryIO,
    ) -> None:
        super().__init__(tensors, backend, bits, progress)
        self._file, self.images = file, list[list[tuple[Extent, bool]]]()

    def _matrix(self, binding: Binding) -> Matrix:
        matrix, images = super()._matrix(binding), []
        assert isinstance(matrix, AnyMatrix)
        for part in matrix.parts:
            unit, (arrays, is_packed) = _unit(part.spec, part.storage.data.nbytes), part.image()
            images.append((append_extent(self._file, arrays, unit), is_packed))
        self.images.append(images)
        return Unloaded(binding.spec)

    def warn(self, message: str) -> None:
        """Do nothing, since the load gives the warning."""


class _MappedWeights(Weights):
    """A reader that takes its matrices from the file, and the small tensors from the checkpoint."""

    def __init__(
        self,
        dry: Ledger,
        backend: CpuBackend,
        bits: int | None,
        file: CheckedFile,
        manifest: Manifest,
    ) -> None:
        super().__init__(dry.tensors, backend, bits)
        self._cpu, self._file, self._hashes = backend, file, manifest["hashes"]
        self._images = iter(manifest["matrices"])
        self.ledger.is_paged = backend.pager is not None

    def _matrix(self, binding: Binding) -> Matrix:
        self.ledger.hashes |= {source.name: self._hashes[source.name] for source in binding.sources}
        images = [(Extent(*extent), is_packed) for extent, is_packed in next(self._images)]
        return self._cpu.mapped_matrix(binding.spec, self._file, images, binding.bias)

    def _hash_table(self, table: DiskTable, kind: Kind) -> str:
        return str(self._hashes[table.name])


def _unit(spec: MatrixSpec, size: int) -> int:
    if spec.is_routed:
        return size // spec.experts
    return TABLE_UNIT if spec.lookup_only else UNIT


def _described(binding: Binding) -> list[Any]:
    spec = binding.spec
    formats = [f"{form} {rows}" for form, rows in spec.mixed] or str(spec.format)
    sizes = [spec.experts, spec.outputs, spec.inputs, spec.gated, spec.lookup_only]
    return [*sizes, spec.dtype.name, formats, [source.name for source in binding.sources]]


@functools.cache
def _code_digest() -> str:
    root = Path(__file__).parents[1]
    paths = sorted(path for package in LAYOUT_PACKAGES for path in (root / package).rglob("*.py"))
    return xxhash.xxh3_128_hexdigest(b"".join(path.read_bytes() for path in paths))


def _hash(value: Any) -> str:
    return xxhash.xxh3_128_hexdigest(json.dumps(value, sort_keys=True).encode())
