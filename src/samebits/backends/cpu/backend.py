"""The `Backend` of the CPU."""

import copy
import itertools
from collections import abc
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any
from weakref import WeakSet

import numpy as np

from ...util import host
from ...util.checked_file import CheckedFile, Extent
from ..base import CacheSpec
from ..batch import CacheGroup
from ..draws import Draw, Score, pack_draws
from ..shapes import StageTrace
from ..specs import Array, LowRank, MatrixSpec, Piece
from . import paging
from .cache import CpuCache
from .forms import FormChooser
from .kernels import lora, products, sampling
from .kernels.packed import PackedWeights
from .matrix import CpuMatrix
from .mixed_matrix import MixedMatrix, part_specs
from .ops import Recorder
from .paging import ExpertPages, Pager, TablePages
from .runtime.memory import HUGE_PAGE, Arena, allocate, give_back, row_stride
from .runtime.program import Input, Program
from .runtime.threads import Threads
from .runtime.workspace import Workspace
from .stage import CpuStage

AnyMatrix = CpuMatrix | MixedMatrix


class CpuBackend:
    name = identity = "cpu"
    cache_dtype: np.dtype[Any] = np.dtype(np.float16)
    cache_share = 0.5
    allocates_lazily = True

    def __init__(
        self, threads: int, packs: bool | None = True, recorder: Callable[..., Recorder] = Recorder
    ) -> None:
        """If `packs` is None, weights start packed, and then take the form that suits the load."""
        self._threads, self._packs = Threads(threads), packs is not False
        self._arena, self._recorder = Arena(), recorder
        self._intermediates = Workspace()  # stages run one at a time, so they share it
        self._stages = WeakSet[CpuStage]()
        self._forget_recordings = partial(_forget_recordings, self._stages)
        self._forms = FormChooser(self._threads, self._forget_recordings) if packs is None else None
        # Keyed by kernel and rows.
        self._programs: dict[tuple[Callable[..., None], int], Program] = {}
        self._matrices = 0
        self._files: set[CheckedFile] = set()
        self.claimed_bytes = 0  # by mapped weights and slots, which the host counts as free
        self.pager: Pager | None = None

    def for_preparing(self) -> "CpuBackend":
        """A back end on the same threads, whose matrices are only made to be written to a file."""
        other = copy.copy(self)
        other._forms, other._arena = None, Arena(slab=0)
        return other

    def free_memory(self) -> int:
        return max(host.free_memory() - self.claimed_bytes, 0)

    def tasks_done(self) -> int:
        return self._threads.tasks_done

    def avoid_float16(self) -> None:
        """Do nothing, since activations are always float32."""

    def keeps(self, spec: MatrixSpec) -> bool:
        return True

    def packs(self, spec: MatrixSpec) -> bool:
        """Whether a matrix starts out packed. None that may stay on disk does, since an expert's or
        a row's patches would lie elsewhere.
        """
        is_paged = self.pager and (spec.is_routed or spec.lookup_only)
        return self._packs and not is_paged and not spec.format and PackedWeights.suits(spec)

    def matrix_bytes(self, spec: MatrixSpec) -> int:
        return sum(CpuMatrix.bytes_for(part, self.packs(part)) for part in part_specs(spec))

    def matrix(self, spec: MatrixSpec, pieces: Iterable[Piece], bias: Array | None) -> AnyMatrix:
        def new(part: MatrixSpec) -> CpuMatrix:
            return CpuMatrix(part, self._matrices, self._arena, self.packs(part))

        matrix = self._assemble(spec, new, bias)
        self.write_rows(matrix, np.arange(spec.experts * spec.outputs), pieces)
        return self._offer_forms(matrix)

    def mapped_matrix(
        self,
        spec: MatrixSpec,
        file: CheckedFile,
        images: Iterable[tuple[Extent, bool]],
        bias: Array | None,
    ) -> AnyMatrix:
        """A matrix from the extents of its parts' images, each with whether it is packed.

        Unless `stays_on_disk` holds for the matrix, the caller must have verified the extents.
        """
        self._files.add(file)
        remaining = iter(images)

        def new(part: MatrixSpec) -> CpuMatrix:
            extent, is_packed = next(remaining)
            matrix = CpuMatrix(part, self._matrices, self._arena, is_packed, file.view(extent))
            claimed, data = extent.size, matrix.storage.data
            if self.pager and part.is_routed:
                matrix.pages = ExpertPages(self.pager, file, extent, data.itemsize)
                claimed = matrix.pages.slots.nbytes
            elif self.stays_on_disk(part):
                matrix.rows_on_disk = TablePages(file, extent, data.shape[1], data[0, 0].nbytes)
                claimed = paging.TABLE_BYTES
            self.claimed_bytes += claimed
            if self._forms:
                self._forms.set_aside(claimed)
            return matrix

        return self._offer_forms(self._assemble(spec, new, bias))

    def page(self, share: float) -> Pager:
        """Leave large tables on disk, and all but this share of the experts. Call it first."""
        self.pager, self._forms = Pager(share), None
        return self.pager

    def stays_on_disk(self, spec: MatrixSpec) -> bool:
        is_large_table = spec.lookup_only and self.matrix_bytes(spec) > paging.TABLE_BYTES
        return bool(self.pager) and (spec.is_routed or is_large_table)

    def write_rows(self, matrix: AnyMatrix, rows: Array, pieces: Iterable[Piece]) -> None:
        storages = [part.storage for part in matrix.parts]
        matrix.write(self._threads, rows, pieces)
        if storages != [part.storage for part in matrix.parts]:
            self._forget_recordings()

    def write_bias(self, matrix: AnyMatrix, bias: Array) -> None:
        matrix.bias[products.columns(matrix.spec)] = bias

    def write_vector(self, vector: Array, values: Array) -> None:
        vector[: len(values)] = values

    def quantized_copy(self, matrix: CpuMatrix, bits: int) -> CpuMatrix:
        return matrix.quantized_copy(self._threads, bits)

    def discard(self, holders: Iterable[AnyMatrix | CpuCache | Array]) -> None:
        for holder in holders:
            if isinstance(holder, CpuCache):
                for array in holder.parts:
                    give_back(array)
            elif isinstance(holder, AnyMatrix):
                for part in holder.parts:
                    part.discard()
            else:
                give_back(holder)
        self._intermediates.clear()
        for stage in self._stages:
            stage.results.clear()

    def adapter(self, terms: Iterable[LowRank]) -> lora.CpuAdapter:
        by_matrix: dict[tuple[int, int], list[lora.Term]] = {}
        for matrix, outputs, down, up in terms:
            assert isinstance(matrix, AnyMatrix)
            term = lora.Term(products.columns(matrix.spec)[outputs], down, up)
            by_matrix.setdefault((matrix.index, len(matrix.bias)), []).append(term)
        adapter = lora.CpuAdapter(self._matrices)
        for (index, width), matrix_terms in by_matrix.items():
            adapter.add(index, width, matrix_terms)
        return adapter

    def vector(self, values: Array) -> Array:
        padded = np.zeros(row_stride(len(values)), np.float32)
        padded[: len(values)] = values
        return padded

    def cache(self, spec: CacheSpec, num_blocks: int) -> CpuCache:
        if self._forms:
            self._forms.set_aside(spec.block_bytes * num_blocks)
        return CpuCache(spec, num_blocks)

    def empty(self, rows: int, width: int) -> Array:
        if self._forms:
            self._forms.set_aside(4 * rows * width)
        return allocate((rows, row_stride(width)), np.float32, huge_pages=4 * width >= HUGE_PAGE)

    def stage(
        self, trace: StageTrace, caches: Mapping[CacheGroup, CpuCache], states: Array | None = None
    ) -> CpuStage:
        observe = self._forms.observe if self._forms else None
        stage = CpuStage(
            *(self._threads, self._intermediates, trace, caches, states),
            *(observe, self._files, self._recorder),
        )
        self._stages.add(stage)
        return stage

    def upload(self, rows: Array) -> Array:
        padded = np.zeros((len(rows), row_stride(rows.shape[1])), np.float32)
        padded[:, : rows.shape[1]] = rows
        return padded

    def download(self, x: Array, width: int) -> Array:
        return x[:, :width].copy()

    def concat(self, parts: abc.Sequence[Array]) -> Array:
        return np.concatenate(parts)

    def sample(self, logits: Array, vocab: int, draws: abc.Sequence[Draw]) -> list[int]:
        tokens = np.empty(len(draws), np.int32)
        self._by_rows(sampling.sample, logits, vocab, *_packed(draws, vocab), tokens)
        return tokens.tolist()

    def process(self, logits: Array, vocab: int, draws: abc.Sequence[Draw]) -> Array:
        processed = np.empty_like(logits)
        self._by_rows(sampling.process, logits, vocab, *_packed(draws, vocab), processed)
        return processed

    def score(self, logits: Array, vocab: int, tokens: abc.Sequence[int], top: int) -> list[Score]:
        ids = np.empty((len(tokens), top + 1), np.int32)
        ids[:, 0] = tokens
        logprobs, ranks = np.empty(ids.shape, np.float32), np.empty(len(ids), np.int32)
        self._by_rows(sampling.score, logits, vocab, top, ids, logprobs, ranks)
        rows = zip(logprobs.tolist(), ranks.tolist(), ids.tolist(), strict=True)
        return [Score(values[0], rank, best[1:], values[1:]) for values, rank, best in rows]

    def close(self) -> None:
        self._threads.close()
        if self.pager:
            self.pager.readers.shutdown()
            self.pager.matrices.clear()  # they refer to the pager, and would outlive the engine

    def _assemble(
        self, spec: MatrixSpec, new: Callable[[MatrixSpec], CpuMatrix], bias: Array | None
    ) -> AnyMatrix:
        matrix = MixedMatrix(spec, self._matrices, new) if spec.mixed else new(spec)
        self._matrices += 1
        if bias is not None:
            self.write_bias(matrix, bias)
        return matrix

    def _offer_forms(self, matrix: AnyMatrix) -> AnyMatrix:
        if self._forms and isinstance(matrix, CpuMatrix) and matrix.may_pack:
            self._forms.add(matrix)
        return matrix

    def _by_rows(
        self, kernel: Callable[..., None], logits: Array, vocab: int, *arguments: int | Array
    ) -> None:
        rows, stride = logits.shape
        given = (rows, logits, stride, vocab, *arguments)
        if (key := (kernel, rows)) not in self._programs:
            kinds = ("int" if isinstance(x, int) else x.dtype.name for x in given)
            program = Program(self._threads)
            program.call(kernel, rows, *itertools.starmap(Input, enumerate(kinds)))
            self._programs[key] = program
        self._programs[key].run(given, sampling.scratch_bytes(vocab))


def _forget_recordings(stages: Iterable[CpuStage]) -> None:
    for stage in stages:
        stage.forget_recordings()


def _packed(draws: abc.Sequence[Draw], vocab: int) -> tuple[Array, ...]:
    extras = np.zeros((len(draws), sampling.EXTRAS), np.int64)
    for row, draw in enumerate(draws):
        if draw.edits is not None:
            extras[row, sampling.EDITS] = draw.edits.ctypes.data
            extras[row, sampling.NUM_EDITS] = len(draw.edits)
        if draw.allowed is not None:
            extras[row, sampling.ALLOWED] = draw.allowed.ctypes.data
    return *pack_draws(draws, vocab), extras
