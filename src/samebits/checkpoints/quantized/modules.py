"""The tensors of one quantised linear module, as each scheme stores them."""

import math
from abc import abstractmethod
from collections.abc import Mapping
from typing import Any

import ml_dtypes
import numpy as np

from ...backends.blocks import BLOCK, FLOAT8, MXFP4, BlockFormat, Blocks, mxfp4_scales
from ...backends.specs import Array, Piece
from ...util.integers import ceil_div
from ..tensors.base import TensorEntry
from ..tensors.matrices import StoredMatrix
from ..tensors.stored import DTYPES as FLOATS

DTYPES: dict[str, Any] = FLOATS | {"I64": "<i8", "I32": "<i4", "I16": "<i2", "I8": "i1", "U8": "u1"}
DTYPES |= {"F8_E4M3": FLOAT8, "F8_E5M2": ml_dtypes.float8_e5m2, "F8_E8M0": ml_dtypes.float8_e8m0fnu}
AWQ_ORDER = [0, 4, 1, 5, 2, 6, 3, 7]  # the position in a word of each of its eight outputs
SPANS = (256, 128, 64, 32)
THREE_BIT_CONSTANTS = [0x24924924, 0x92492492, 0x49249249]  # see `Gptq`


class Parts:
    """A module's tensors, by the last word of their names."""

    def __init__(self, module: str, entries: Mapping[str, TensorEntry]) -> None:
        self.module, self._entries = module, entries
        self.used: set[str] = set()
        self.bytes = 0

    def __contains__(self, part: str) -> bool:
        return self.module + part in self._entries

    def entry(self, part: str) -> TensorEntry:
        if part not in self:
            raise ValueError(f"the checkpoint lacks the tensor {self.module}{part}")
        entry = self._entries[name := self.module + part]
        if entry.dtype not in DTYPES:
            raise ValueError(
                f"the tensor {name} has the type {entry.dtype}, which is not implemented"
            )
        if name not in self.used:
            self.used.add(name)
            self.bytes += math.prod(entry.shape) * np.dtype(DTYPES[entry.dtype]).itemsize
        return entry

    def __getitem__(self, part: str) -> Array:
        """A tensor, memory-mapped for as long as the caller holds it."""
        path, offset, dtype, shape = self.entry(part)
        return np.asarray(np.memmap(path, DTYPES[dtype], "r", offset, shape or (1,)))


class Grouped(StoredMatrix):
    """A matrix whose weights are `scale * (value - zero)`, with a scale and a zero for each group
    of inputs.
    """

    def __init__(
        self, parts: Parts, scheme: str, shape: tuple[int, int], bits: int, group_of: Array
    ) -> None:
        """`bits` is 0 for floats. `group_of` has each input's group."""
        self.parts, self.quantized_as, self.shape = parts, scheme, shape
        self._bits, self._group_of = bits, group_of
        last = np.array([shape[0] - 1])
        values = self.values(last)
        scales = self.scales(last)
        zeros = self.zeros(np.arange(shape[0]))
        groups = range(scales.shape[1])
        if values.shape[1] != len(group_of) or not (
            group_of.min() in groups and group_of.max() in groups
        ):
            raise ValueError("their shapes or groups disagree")
        self.row_bytes, order = parts.bytes / shape[0], np.argsort(group_of, kind="stable")
        self.format = self._format(
            values.dtype, scales.dtype, zeros is not None and bool(zeros.any())
        )
        if self.format and (order != np.arange(len(order))).any():
            self.input_order = order

    @abstractmethod
    def values(self, rows: Array) -> Array:
        """The rows' quantised values: 8-bit floats, or int8 centred on 0."""

    @abstractmethod
    def scales(self, rows: Array) -> Array: ...

    def zeros(self, rows: Array) -> Array | None:
        """The rows' zero points, centred as `values` are."""
        return None

    def take(self, rows: Array) -> Piece:
        values, scales, zeros = self.values(rows), self.scales(rows), self.zeros(rows)
        if not self._bits and not np.isfinite(values).all():
            raise ValueError(f"the tensor {self.parts.module}weight holds a NaN")
        if not (form := self.format):
            centres = 0 if zeros is None else zeros[:, self._group_of]
            return scales.astype(np.float32)[:, self._group_of] * (
                values.astype(np.float32) - centres
            )
        order = slice(None) if self.input_order is None else self.input_order
        groups = self._group_of[order][:: form.span]
        factors = {"scales": scales[:, groups].astype(form.scale_type)}
        if form.offsets and zeros is not None:
            steps = zeros[:, groups].repeat(form.span // BLOCK, 1)
            factors |= {"offsets": factors["scales"], "offset_steps": steps}
        codes = values[:, order].view(np.uint8) + np.uint8(form.zero)
        return Blocks(format=form, codes=codes, **factors)

    def _format(
        self, values: np.dtype[Any], scales: np.dtype[Any], offsets: bool
    ) -> BlockFormat | None:
        """The block format that holds this matrix exactly, or None if there is none."""
        scale_type: Any = scales.name if scales.name in ("float16", "bfloat16") else "float32"
        sizes = np.bincount(self._group_of)
        span = next((span for span in SPANS if not (sizes % span).any()), None)
        if not span or (offsets and scale_type == "float32") or values not in (np.int8, FLOAT8):
            return None
        bits: Any = max(self._bits, 4) if 0 < self._bits < 7 else 8
        return BlockFormat(
            bits=bits,
            zero=0 if bits == 8 else 1 << bits - 1,
            table=None if self._bits else "float8",
            scale_type=scale_type,
            span=span,
            offsets=offsets,
            offset_steps=offsets,
        )


class Gptq(Grouped):
    """A GPTQ matrix, whose words pack neighbouring inputs.

    The format's first version stores each zero minus one. GPTQModel subtracts those ones from whole
    words, so a zero of 0 borrows from its neighbour. In 3 bits it did so only before release 7,
    with constants that are not one for each field.
    """

    def __init__(
        self, parts: Parts, group_size: int, is_first_version: bool, gptqmodel: int | None
    ) -> None:
        groups, outputs = parts.entry("scales").shape
        bits = 8 * parts["qzeros"][0].nbytes // outputs
        inputs = 8 * parts["qweight"][:, 0].nbytes // bits
        if bits not in (2, 3, 4, 8):
            raise ValueError(f"{bits} bits are not implemented")
        by_word = is_first_version and gptqmodel is not None and (bits != 3 or gptqmodel < 7)
        self._shifts_words, self._zero_shift = by_word, int(is_first_version and not by_word)
        group_of = (
            np.array(parts["g_idx"]) if "g_idx" in parts else _in_order(inputs, groups, group_size)
        )
        super().__init__(parts, "GPTQ", (outputs, len(group_of)), bits, group_of)

    def values(self, rows: Array) -> Array:
        return _centred(
            unpack(self.parts["qweight"][:, rows].T, self._bits, self.shape[1]), self._bits
        )

    def scales(self, rows: Array) -> Array:
        return self.parts["scales"][:, rows].T

    def zeros(self, rows: Array) -> Array:
        words = self.parts["qzeros"].view(f"<u{self.parts['qzeros'].itemsize}")
        if self._shifts_words:
            ones = (2 ** (8 * words.itemsize) - 1) // (2**self._bits - 1)
            constants = THREE_BIT_CONSTANTS if self._bits == 3 else [ones]
            words = words + np.resize(np.array(constants).astype(words.dtype), words.shape[1])
        stored = unpack(words, self._bits, len(self))[:, rows].T
        return _centred(stored + np.uint8(self._zero_shift) & 2**self._bits - 1, self._bits)


class Awq(Grouped):
    """An AWQ matrix, whose words pack neighbouring outputs."""

    def __init__(self, parts: Parts, group_size: int) -> None:
        (groups, outputs), (inputs, _) = parts.entry("scales").shape, parts.entry("qweight").shape
        super().__init__(parts, "AWQ", (outputs, inputs), 4, _in_order(inputs, groups, group_size))

    def values(self, rows: Array) -> Array:
        return self._outputs("qweight", rows)

    def scales(self, rows: Array) -> Array:
        return self.parts["scales"][:, rows].T

    def zeros(self, rows: Array) -> Array:
        return self._outputs("qzeros", rows)

    def _outputs(self, part: str, rows: Array) -> Array:
        shifts = 4 * np.array(AWQ_ORDER, np.int32)[rows % 8, None]
        return _centred((self.parts[part].T[rows // 8] >> shifts & 15).astype(np.uint8), 4)


class Scaled(Grouped):
    """A compressed-tensors or FP8 matrix: a row for each output, and a scale for each block."""

    def __init__(self, parts: Parts, scheme: str, blocks: list[tuple[int, int]]) -> None:
        """`blocks` has the sizes that the config names."""
        self._scale = "weight_scale" if "weight_scale" in parts else "weight_scale_inv"
        if "weight_packed" in parts:
            outputs, inputs = parts["weight_shape"].tolist()
            bits = 8 * parts["weight_packed"][0].nbytes // inputs
        else:
            outputs, inputs = parts.entry("weight").shape
            bits = {"I8": 8, "F8_E4M3": 0, "F8_E5M2": 0}[parts.entry("weight").dtype]
        self._grid = grid = (*parts.entry(self._scale).shape, 1, 1)[:2]
        fitting = (x for x in blocks if grid == (ceil_div(outputs, x[0]), ceil_div(inputs, x[1])))
        height, width = next(fitting, (0, 0))
        self._height = _group_size(outputs, grid[0], height)
        group_of = _in_order(inputs, grid[1], width)
        if "weight_g_idx" in parts and parts["weight_g_idx"].min() >= 0:
            group_of = np.array(parts["weight_g_idx"])
        super().__init__(parts, scheme, (outputs, inputs), bits, group_of)

    def values(self, rows: Array) -> Array:
        if "weight_packed" not in self.parts:
            return self.parts["weight"][rows]
        return _centred(
            unpack(self.parts["weight_packed"][rows], self._bits, self.shape[1]), self._bits
        )

    def scales(self, rows: Array) -> Array:
        scales = self.parts[self._scale].reshape(self._grid)[rows // self._height]
        return scales.view(ml_dtypes.float8_e8m0fnu) if scales.dtype == np.uint8 else scales

    def zeros(self, rows: Array) -> Array | None:
        if "weight_zero_point" not in self.parts:
            return None
        zeros = self.parts["weight_zero_point"]
        if zeros.dtype == np.int32:
            zeros = _centred(unpack(zeros.T, self._bits, self._grid[0]).T, self._bits)
        return zeros.reshape(self._grid)[rows // self._height].astype(np.int8)


class Mxfp4(StoredMatrix):
    """All of a layer's experts in MXFP4. A byte holds two neighbouring inputs."""

    format, quantized_as = MXFP4, "MXFP4"

    def __init__(self, parts: Parts) -> None:
        *rows, blocks = parts.entry("_scales").shape
        if parts.entry("_blocks").shape != (*rows, blocks, BLOCK // 2):
            raise ValueError("their shapes disagree")
        self.parts, self.shape = parts, (math.prod(rows), blocks * BLOCK)
        self.row_bytes = parts.bytes / len(self)

    def take(self, rows: Array) -> Piece:
        packed, powers = (
            self.parts[x].view(np.uint8).reshape(len(self), -1)[rows]
            for x in ("_blocks", "_scales")
        )
        return Blocks(
            format=MXFP4, codes=unpack(packed, 4, self.shape[1]), scales=mxfp4_scales(powers)
        )


def _in_order(count: int, groups: int, size: int) -> Array:
    """The group of each of `count` items."""
    return np.arange(count) // _group_size(count, groups, size)


def _group_size(count: int, groups: int, size: int) -> int:
    """The items in a group. The last group may be short, if the config gives the group size."""
    if size < 1 or ceil_div(count, size) != groups:
        size, rest = divmod(count, groups)
        if rest:
            raise ValueError(f"{groups} groups do not divide {count}")
    return size


def unpack(words: Array, bits: int, count: int) -> Array:
    """The first `count` unsigned values of each row.

    They are packed end to end from the lowest bit.
    """
    data = np.ascontiguousarray(words).view(np.uint8)
    if bits == 8:
        return data[:, :count]
    if bits == 4:
        return np.stack([data & 15, data >> 4], -1).reshape(len(data), -1)[:, :count]
    each = np.unpackbits(data, axis=1, bitorder="little")[:, : count * bits]
    return np.packbits(each.reshape(len(data), count, bits), axis=2, bitorder="little")[..., 0]


def _centred(values: Array, bits: int) -> Array:
    return (values - np.uint8(1 << bits - 1)).view(np.int8)
