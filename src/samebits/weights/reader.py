"""The reader through which a family gets its tensors. They go to the back end a piece at a time,
and are hashed.

A family's constructor also runs to update the weights, and over a trainer's parameters. So it may
apply to `floats` only operations that NumPy and PyTorch share, and must use `exp` and `join` for
the rest.
"""

import copy
import logging
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import Any, Literal, Self

import numpy as np

from ..backends.base import Backend
from ..backends.specs import Activation, Array, Matrix, MatrixSpec, Norm, Piece, Vector
from ..checkpoints.tensors.base import Shape, Tensors
from ..checkpoints.tensors.matrices import Gathered, concatenate
from ..util import exact
from ..util.integers import ceil_div
from .disk_table import DiskTable
from .ledger import Binding, Kind, Ledger, Source, Stack, as_it_is, hash_of, start_hash
from .pieces import is_stacked, matrix_rows, read, stored_fields, stored_matrix

log = logging.getLogger(__name__)


class Weights:
    def __init__(
        self,
        tensors: Tensors,
        backend: Backend,
        bits: int | None,
        progress: Callable[[int], object] = lambda size: None,
    ) -> None:
        self._tensors, self._backend, self._progress = tensors, backend, progress
        self._bits = bits
        self._prefix = ""
        self.lm_head: Literal["needed", "if stored", "none"] = "needed"
        self.with_images = False  # whether an image encoder will be read too
        self.ledger = Ledger(tensors=tensors)

    def under(self, module: str) -> Self:
        """The same weights, with names that are relative to a module."""
        inner = copy.copy(self)
        inner._prefix = f"{self._prefix}{module}."
        return inner

    def beside(self, module: str) -> Self:
        """The same weights, with names that are relative to a sibling of this module."""
        outer = copy.copy(self)
        outer._prefix = self._prefix[: self._prefix.rfind(".", 0, -1) + 1]
        return outer.under(module)

    def unquantised(self) -> Self:
        plain = copy.copy(self)
        plain._bits = None
        return plain

    def has(self, name: str) -> bool:
        return self._prefix + name in self._tensors.names()

    def has_shape(self, name: str, *shape: int) -> bool:
        try:
            return self.has(name) and self._tensors.dtype(self._prefix + name, shape) is not None
        except ValueError:
            return False

    def require(self, name: str) -> None:
        """Refuse a checkpoint that lacks a tensor. Dummy weights lack none."""
        if self._tensors.names() and not self.has(name):
            raise ValueError(f"the checkpoint lacks the tensor {self._prefix}{name}")

    def ignore(self, *modules: str) -> None:
        """Mark modules that a checkpoint may hold, though the model never runs them."""
        self.ledger.ignored += [f"{self._prefix}{module}." for module in modules]

    def floats(self, name: str, *shape: int) -> Array:
        """A small tensor. An update writes into this very array, so a family may keep views."""
        source = self._source(name, shape)
        values = np.concatenate(list(read(self._tensors, source)))
        self.ledger.hashes[source.name] = hash_of(values)
        return self.ledger.floats.setdefault(source.name, values.astype(np.float32, copy=False))

    def joined_floats(self, whole: str, parts: list[str], *shape: int) -> Array:
        """Small tensors of one shape, end to end. A trainer holds them as the tensor `whole`."""
        self.ledger.joined[self._prefix + whole] = [self._prefix + name for name in parts]
        return self.join([self.floats(name, *shape) for name in parts])

    def integers(self, name: str, usual: Array) -> Array:
        """A tensor of integers, or the `usual` one if none is stored."""
        values, is_stored, name = usual, self.has(name), self._prefix + name
        if is_stored:
            stored = self._tensors.rows(name, usual.shape).floats()
            if stored.dtype.kind != "i":
                raise ValueError(f"the tensor {name} is {stored.dtype.name}, and not integers")
            values = stored.astype(np.int64).reshape(usual.shape)
        self.ledger.ignored.append(name)
        self.ledger.hashes[name] = hash_of(np.ascontiguousarray(values, np.int64))
        return self.ledger.integers.setdefault(name, values)

    def disk_table(self, module: str, rows: int, width: int, shards: int) -> DiskTable:
        """An embedding table that stays in its files: one tensor, or up to `shards` equal ones."""
        each, name = ceil_div(rows, shards), f"{self._prefix}{module}.weight"
        counts = {name: rows}
        if self.has(f"{module}.shard_0.weight"):
            counts = {
                f"{self._prefix}{module}.shard_{start // each}.weight": min(each, rows - start)
                for start in range(0, rows, each)
            }
        table = DiskTable(name, {x: self._tensors.rows(x, (n, width)) for x, n in counts.items()})
        self.ignore(module)
        self.ledger.hashes[name] = self._hash_table(table, Kind((rows, width), table.dtype))
        return self.ledger.disk_tables.setdefault(name, table)

    def exp(self, values: Array) -> Array:
        return exact.exp(values)

    def join(self, parts: list[Array]) -> Array:
        return np.concatenate(parts)

    def vector(self, values: Array) -> Vector:
        self.ledger.vectors.append(self._backend.vector(values.astype(np.float32)))
        return self.ledger.vectors[-1]

    def norm(self, module: str, width: int, eps: float, offset: float = 0.0) -> Norm:
        """An RMSNorm. `offset` is added to its weight."""
        weight = self.floats(f"{module}.weight", width)
        return Norm(weight=self.vector(weight + offset if offset else weight), width=width, eps=eps)

    def head_norm(self, module: str, heads: int, dim: int, eps: float, offset: float = 0.0) -> Norm:
        """An RMSNorm of each head, with one weight for all heads."""
        weight = self.join([self.floats(f"{module}.weight", dim) + offset] * heads)
        return Norm(weight=self.vector(weight), width=heads * dim, eps=eps, groups=heads)

    def plain_norm(self, width: int, eps: float, groups: int = 1) -> Norm:
        """An RMSNorm that has no weight."""
        return Norm(weight=self.vector(np.ones(width)), width=width, eps=eps, groups=groups)

    def layer_norm(self, module: str, width: int, eps: float, has_bias: bool = True) -> Norm:
        weight = self.vector(self.floats(f"{module}.weight", width))
        bias = self.vector(self.floats(f"{module}.bias", width)) if has_bias else None
        return Norm(weight=weight, width=width, eps=eps, centred=True, bias=bias)

    def linear(
        self,
        outputs: dict[str, int],
        inputs: int,
        *,
        bias: bool | Array = False,
        min_bits: int = 0,
        never_quantize: bool = False,
        order: Array | None = None,
        suffix: str = ".weight",
        **ending: Any,
    ) -> Matrix:
        """One matrix made by stacking the named modules' weights, with its rows taken in `order`.

        `ending` has fields of `MatrixSpec`. Set `never_quantize` for an exit gate or a router: such
        a matrix is tiny, and rounding it would send rows another way.
        """
        sources = [self._source(x + suffix, (size, inputs)) for x, size in outputs.items()]
        biases = None if isinstance(bias, bool) else bias
        if bias is True:
            biases = self.join([self.floats(f"{x}.bias", size) for x, size in outputs.items()])
        if biases is not None and order is not None:
            biases = biases[order]
        bits = max(self._bits, min_bits) if self._bits and not never_quantize else None
        return self._bind(sources, biases, order, bits=bits, **ending)

    def rearranged(
        self,
        name: str,
        shape: Shape,
        arrange: Callable[[Any], Any],
        bias: Array | None = None,
        **ending: Any,
    ) -> Matrix:
        """A matrix that `arrange` makes of a tensor. `ending` has fields of `MatrixSpec`."""
        sources = [self._source(name, shape, arrange)]
        return self._bind(sources, bias, None, bits=self._bits, **ending)

    def by_heads(
        self, name: str, shape: Shape, heads: int, arrange: Callable[[Any], Any] = as_it_is
    ) -> Matrix:
        """A matrix for each head, from a tensor that has them one after another once arranged."""
        source = replace(self._source(name, shape, arrange), is_widened=arrange is not as_it_is)
        bits = self._bits and 8  # these have few inputs, or pass all of attention
        return self._bind([source], None, None, experts=heads, by_heads=True, bits=bits)

    def experts(
        self,
        name: str,
        shape: tuple[int, int, int],
        modules: Iterable[str] = (),
        *,
        rearrange: Callable[[Any], Any] = as_it_is,
        bias: Array | None = None,
        activation: Activation | None = None,
        gated: bool = True,
    ) -> Matrix:
        """A matrix of all experts, from a stacked tensor or from each expert's `modules`.

        Both forms hash alike. `rearrange` turns one expert's tensor into [outputs, inputs]. Only a
        matrix with an activation can be gated.
        """
        (count, rows, columns), modules = shape, list(modules) or [name]
        each, whole, sources = rows // len(modules), self._prefix + name, []
        for expert in range(count):
            for nth, module in enumerate(modules):
                stack = Stack(whole, shape, expert, slice(nth * each, (nth + 1) * each))
                sources.append(
                    self._source(f"{expert}.{module}.weight", (each, columns), rearrange, stack)
                )
        self.ledger.stacks[whole] = sources
        ending = {"activation": activation, "gated": gated and activation is not None}
        return self._bind(sources, bias, None, experts=count, bits=self._bits, **ending)

    def convolution(self, module: str, outputs: int, *kernel: int) -> Matrix:
        """A convolution whose stride equals its kernel size, as a matrix for each patch."""
        shape, bias = (outputs, *kernel), self.floats(f"{module}.bias", outputs)
        return self.rearranged(f"{module}.weight", shape, lambda x: x.reshape(outputs, -1), bias)

    def table(self, module: str, rows: int, width: int, is_head: bool = False) -> Matrix:
        """An embedding table, or a head, which may serve as a table too."""
        return self.linear(
            {module: rows}, width, float32_out=True, min_bits=8, lookup_only=not is_head
        )

    def embedding_and_head(
        self, embedding: str, head: str, vocab: int, hidden: int, *, tied: bool
    ) -> tuple[Matrix, Matrix | None]:
        if tied and self.has(f"{head}.weight") and not self.has(f"{embedding}.weight"):
            embedding, head = head, embedding  # safetensors keeps one name of a shared tensor
        table = self.table(embedding, vocab, hidden, is_head=tied)
        is_absent = not tied and self._tensors.names() and not self.has(f"{head}.weight")
        if self.lm_head == "none" or (self.lm_head == "if stored" and is_absent):
            self.ignore(head)
            return table, None
        if tied and not self._differ(f"{embedding}.weight", f"{head}.weight", (vocab, hidden)):
            self.ledger.tied[f"{head}.weight"] = f"{embedding}.weight"
            return table, table
        return table, self.table(head, vocab, hidden, is_head=True)

    def warn(self, message: str) -> None:
        log.warning(message)

    def _differ(self, embedding: str, head: str, shape: Shape) -> bool:
        """Whether a tied head is also stored, with other values than the embedding."""
        if not self.has(head):
            return False
        self._tensors.dtype(head, shape)
        both = (read(self._tensors, Source(name=x, shape=shape)) for x in (embedding, head))
        pairs = zip(*both, strict=True)
        if all(a.dtype == b.dtype and a.tobytes() == b.tobytes() for a, b in pairs):
            return False
        self.warn(f"config.json ties {embedding} to {head}, but they differ; using both")
        return True

    def _hash_table(self, table: DiskTable, kind: Kind) -> str:
        digest = start_hash(kind)
        for values in table.contents():
            digest.update(np.ascontiguousarray(values).view(np.uint8).data)
        return str(digest.hexdigest())

    def _source(
        self,
        name: str,
        shape: Shape,
        arrange: Callable[[Any], Any] = as_it_is,
        stack: Stack | None = None,
    ) -> Source:
        """A tensor as a matrix's source, after checking that it exists."""
        source = Source(name=self._prefix + name, shape=shape, arrange=arrange, stack=stack)
        stored = stack if stack and is_stacked(self._tensors, source) else source
        self.ledger.kinds[source.name] = Kind(shape, self._tensors.dtype(stored.name, stored.shape))
        return source

    def _bind(
        self, sources: list[Source], bias: Any, order: Array | None, experts: int = 1, **others: Any
    ) -> Matrix:
        shapes = [source.arranged_shape for source in sources]
        dtypes = {self.ledger.kinds[source.name].dtype for source in sources}
        stored = [stored_matrix(self._tensors, source) for source in sources]
        spec = MatrixSpec(
            outputs=sum(rows for rows, _ in shapes) // experts,
            inputs=shapes[0][1],
            dtype=dtypes.pop() if len(dtypes) == 1 else np.dtype(np.float32),
            experts=experts,
            **others,
        )
        known = list(filter(None, stored))
        if len(known) == len(stored) and not spec.bits:
            compact = replace(spec, **stored_fields(Gathered(known), order, experts))
            spec = compact if self._backend.keeps(compact) else spec
        binding = Binding(spec=spec, sources=sources, order=order, bias=bias)
        self.ledger.matrices.append((binding, matrix := self._matrix(binding)))
        return matrix

    def _matrix(self, binding: Binding) -> Matrix:
        spec = binding.spec
        pieces = (piece for source in binding.sources for piece in self._rows_of(source, spec))
        if spec.mixed:  # its pieces cannot be joined, so each goes to its own rows
            matrix = self._backend.matrix(spec, (), binding.bias)
            self._backend.write_rows(matrix, np.hstack([x for _, x in binding.places()]), pieces)
        else:
            ordered = pieces if binding.order is None else _reordered(pieces, binding.order)
            matrix = self._backend.matrix(spec, ordered, binding.bias)
        self._progress(self._backend.matrix_bytes(spec))
        return matrix

    def _rows_of(self, source: Source, spec: MatrixSpec) -> Iterator[Piece]:
        digest = start_hash(self.ledger.kinds[source.name])
        yield from matrix_rows(self._tensors, source, spec, digest)
        self.ledger.hashes[source.name] = digest.hexdigest()


def _reordered(pieces: Iterable[Piece], order: Array) -> Iterator[Piece]:
    weight = concatenate(list(pieces))
    yield from (weight[order[start : start + 256]] for start in range(0, len(order), 256))
