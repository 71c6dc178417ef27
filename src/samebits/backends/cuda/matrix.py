"""A weight in the device's memory. `kernels/stored.py` describes its arrays."""

from collections.abc import Iterable
from dataclasses import replace

import numpy as np
import torch
from torch.nn.functional import pad

from ..blocks import FACTORS, Blocks
from ..specs import Array, MatrixSpec, Piece
from .kernels import rowwise
from .kernels.stored import Stored, depth_of
from .rounding import quantize
from .runtime.device import Device
from .runtime.memory import Memory

PIECE = 1 << 22  # elements that are written at once


class CudaMatrix:
    """A weight on a GPU. If it is gated, the rows of its two halves alternate."""

    def __init__(self, device: Device, spec: MatrixSpec, dtype: torch.dtype, index: int) -> None:
        """`dtype` is that of plain weights, and `index` its place among its back end's matrices."""
        self._device, self.spec, self.index = device, spec, index
        self.depth = depth_of(spec.inputs, spec.format)
        self.parts = {
            name: Memory(device, spec.experts * spec.outputs, width, dtype=part_type)
            for name, (width, part_type) in _parts_of(spec, dtype).items()
        }
        self.bias: torch.Tensor | None = None  # float32, in the stored order
        self.input_order = None
        if spec.input_order is not None:
            self.input_order = device.move(spec.input_order.astype(np.int32))
        self.copies: list[CudaMatrix] = []

    @staticmethod
    def bytes_for(spec: MatrixSpec, dtype: torch.dtype) -> int:
        row = sum(
            width * part_type.itemsize for width, part_type in _parts_of(spec, dtype).values()
        )
        return spec.experts * spec.outputs * row

    @property
    def stored(self) -> Stored:
        return Stored(**{name: memory.data for name, memory in self.parts.items()})

    def places(self, rows: Array) -> Array:
        """The stored positions of these rows."""
        if not self.spec.gated:
            return rows
        within_expert, half = rows % self.spec.outputs, self.spec.outputs // 2
        return rows - within_expert + within_expert % half * 2 + within_expert // half

    def write(self, rows: Array, pieces: Iterable[Piece]) -> None:
        places, most = self._device.move(self.places(rows).astype(np.int64)), self._rows_at_once
        for piece in pieces:
            for start in range(0, len(piece), most):
                part = piece[start : start + most]
                part_places, places = places[: len(part)], places[len(part) :]
                if isinstance(part, Blocks):
                    arrays = part.arrays().items()
                    self._write_blocks(
                        part_places, {name: self._device.move(x) for name, x in arrays}
                    )
                else:
                    self._write_floats(part_places, self._device.move(part))
                for copy in self.copies:
                    copy._write_floats(part_places, self._read(part_places))

    def write_bias(self, bias: Array) -> None:
        if self.bias is None:
            self.bias = self._device.empty(len(bias), dtype=torch.float32)
        order = np.argsort(self.places(np.arange(len(bias))))
        self.bias.copy_(self._device.move(bias[order].astype(np.float32)))

    def quantized_copy(self, bits: int) -> "CudaMatrix":
        spec = replace(self.spec, bits=bits, stored=None)
        copy = CudaMatrix(self._device, spec, torch.float32, self.index)
        copy.bias = self.bias
        every = torch.arange(spec.experts * spec.outputs, device=self._device.place)
        for places in every.split(self._rows_at_once):
            copy._write_floats(places, self._read(places))
        self.copies.append(copy)
        return copy

    def free(self) -> None:
        for matrix in (self, *self.copies):
            for memory in matrix.parts.values():
                memory.free()

    @property
    def _rows_at_once(self) -> int:
        return max(PIECE // self.spec.inputs, 1)

    def _read(self, places: torch.Tensor) -> torch.Tensor:
        return rowwise.embed(self._device, self.spec, self.stored, places.int(), torch.float32)

    def _write_floats(self, places: torch.Tensor, rows: torch.Tensor) -> None:
        if form := self.spec.format:
            self._write_blocks(places, quantize(pad(rows, (0, self.depth - rows.shape[1])), form))
        else:
            self._put("data", places, rows.to(self.parts["data"].dtype))

    def _write_blocks(self, places: torch.Tensor, arrays: dict[str, torch.Tensor]) -> None:
        assert self.spec.format
        codes, bits = arrays.pop("codes"), self.spec.format.bits
        arrays["data"] = codes if bits == 8 else _pack(codes & 15, 4)
        if "high_codes" in self.parts:
            arrays["high_codes"] = _pack(codes >> 4, bits - 4)
        for name, values in arrays.items():
            self._put(name, places, values.view(self.parts[name].dtype))

    def _put(self, name: str, places: torch.Tensor, rows: torch.Tensor) -> None:
        data = self.parts[name].data
        data.index_copy_(0, places, pad(rows, (0, data.shape[1] - rows.shape[1])))


def _parts_of(spec: MatrixSpec, dtype: torch.dtype) -> dict[str, tuple[int, torch.dtype]]:
    """The width and type of each of a matrix's arrays."""
    if not (form := spec.format):
        return {"data": (spec.inputs, dtype)}
    depth = depth_of(spec.inputs, form)
    parts = {"data": (depth if form.bits == 8 else depth // 2, torch.uint8)}
    if 4 < form.bits < 8:
        parts["high_codes"] = depth * (form.bits - 4) // 8, torch.uint8
    floats = torch.int16 if form.scale_type == "bfloat16" else getattr(torch, form.scale_type)
    for name in filter(form.has, FACTORS):
        parts[name] = depth // form.shared_by(name), torch.int8 if "steps" in name else floats
    return parts


def _pack(codes: torch.Tensor, bits: int) -> torch.Tensor:
    shifts = torch.arange(0, 8, bits, dtype=torch.uint8, device=codes.device)
    return (codes.unflatten(1, (-1, len(shifts))) << shifts).sum(2, dtype=torch.uint8)
