"""The inner loop of every floating-point product: matmuls, attention scores and value mixing.

Each output is one chain of fused multiply-adds over k, from first to last. How many outputs are
carried in registers at once depends on the row count and the CPU; the chain never does.
"""

from collections import abc
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from ..runtime import codegen as g
from ..runtime.codegen import LANES, Builder, Value
from ..runtime.jit import helper
from ..runtime.simd import Ptr
from .packing import UNIT, UNIT_DEPTH, Unpacker

ROWS = 6  # the most rows in one call
PANELS = 4  # vectors of columns in one call


@helper
def streams(first: Ptr, gap: int) -> tuple[Ptr, Ptr, Ptr, Ptr]:
    return first, first + gap, first + 2 * gap, first + 3 * gap


@intrinsic(prefer_literal=True)
def chain(
    typing: Any,
    x: Any,
    x_stride: Any,
    rows: Any,
    panels: Any,
    columns: Any,
    step: Any,
    depth: Any,
    out: Any,
    out_stride: Any,
    resume: Any,
    ahead: Any,
    ahead_step: Any,
) -> Any:
    """out[row, 16 * p + lane] = sum over k < depth of x[row, k] * panels[p][k * step + lane].

    Of the 64 outputs, only the first `columns` are sure to be computed.
    With `resume` the chains continue from what `out` holds. Meanwhile ahead[p][k * ahead_step] is
    prefetched. bfloat16 panels interleave two values of k, since a shift and a mask then widen a
    whole cache line; their depth is even. Packed panels are blocks, which are unpacked on the way.
    """
    stored, size = panels.dtype.stored, types.int64
    # A constant step gets a copy of its own, which has registers enough for six rows.
    pitch = step if isinstance(step, types.IntegerLiteral) else size
    name = f"chain_{stored}_{getattr(pitch, 'literal_value', 'any')}"

    def emit(context: Any, b: Builder, sig: Any, args: Any) -> None:
        call_outlined(b, name, args, lambda b, *a: _emit(context, b, stored, *a))

    parameters = (x, size, size, panels, size, pitch, size, out, size, types.boolean, ahead, size)
    return types.void(*parameters), emit


def call_outlined(
    b: Builder, name: str, args: abc.Sequence[Value], emit: Callable[..., None]
) -> None:
    """Emit the body once as a function of its own, which keeps registers free and builds short."""
    signature = ir.FunctionType(ir.VoidType(), [arg.type for arg in args])
    function = cgutils.get_or_insert_function(b.module, signature, f"samebits_{name}")
    if function.is_declaration:
        function.linkage = "internal"
        function.attributes.add("noinline")
        emit(ir.IRBuilder(function.append_basic_block()), *function.args)
    b.call(function, args)


def for_each_count(b: Builder, rows: Value, most: int, emit: Callable[[int], None]) -> None:
    """Emit a function's body once for each row count, and branch to the right one."""
    done = b.append_basic_block()
    switch = b.switch(rows, done)
    for count in range(1, most + 1):
        switch.add_case(g.I64(count), case := b.append_basic_block())
        b.position_at_end(case)
        emit(count)
        b.branch(done)
    b.position_at_end(done)
    b.ret_void()


def at(b: Builder, pointer: Value, index: Value | int, stride: Value | int = 1) -> Value:
    index, stride = (g.I64(n) if isinstance(n, int) else n for n in (index, stride))
    return b.gep(pointer, [b.mul(index, stride)])


class Prefetcher:
    """Takes four streams in turn, since memory serves several at once a third faster than one."""

    def __init__(self, b: Builder, starts: Value, pace: Value) -> None:
        self._b, self._pace = b, pace
        self._next = [
            cgutils.alloca_once_value(b, b.extract_value(starts, i)) for i in range(PANELS)
        ]

    def __call__(self) -> None:
        b = self._b
        first, *others = map(b.load, self._next)
        g.prefetch(b, first)
        for slot, pointer in zip(self._next, [*others, b.gep(first, [self._pace])], strict=True):
            b.store(pointer, slot)


def _emit(context: Any, b: Builder, stored: str, *args: Value) -> None:
    x, x_stride, rows, panels, needed, step, depth, out, out_stride, resume, *prefetching = args
    ahead, ahead_step = prefetching
    needed_panels = b.udiv(b.add(needed, g.I64(LANES - 1)), g.I64(LANES))
    pair = 2 if stored in ("bfloat16", "packed") else 1

    prefetch = Prefetcher(b, ahead, b.mul(ahead_step, g.I64(pair)))

    starts = b.bitcast(cgutils.alloca_once_value(b, panels), panels.type.element.as_pointer())

    def weights(pointer: Value, half: int) -> Value:
        if pair == 1:
            return g.widen(context, b, pointer, stored)
        both = g.read(b, pointer, g.WORDS)
        bits = b.and_(both, g.words(-65536)) if half else b.shl(both, g.words(16))
        return b.bitcast(bits, g.FLOATS)

    def add_line(sums: dict[tuple[int, int], Value], lines: list[Value], k: Value) -> None:
        """One value of k, or a pair, from a cache line of each panel."""
        for _ in lines:
            prefetch()
        for half in range(pair):
            loaded = [weights(line, half) for line in lines]
            for row in range(len(sums) // len(lines)):
                value = g.splat(b, b.load(at(b, at(b, at(b, x, row, x_stride), k), half)))
                for panel, weight in enumerate(loaded):
                    total = sums[row, panel]
                    b.store(g.fma(b, value, weight, b.load(total)), total)
            # Without this LLVM loads both halves first, and spills the sums.
            b.fence("acq_rel", "singlethread")

    def add_plain(sums: dict[tuple[int, int], Value], own: list[Value]) -> None:
        with cgutils.for_range_slice(b, g.I64(0), depth, g.I64(pair)) as (k, _):
            add_line(sums, [at(b, start, k, step) for start in own], k)

    def add_packed(sums: dict[tuple[int, int], Value], own: list[Value]) -> None:
        """Through memory, where a patch is one store and no register is held."""
        unpackers = [Unpacker(context, b, block) for block in own]
        units = [cgutils.alloca_once(b, g.I16, UNIT) for _ in own]
        with cgutils.for_range(b, b.udiv(depth, g.I64(UNIT_DEPTH))) as loop:
            for unpacker, unit in zip(unpackers, units, strict=True):
                unit.align = 64
                unpacker.unpack(loop.index, unit)
            b.fence("acq_rel", "singlethread")
            for line in range(2):
                k = b.add(b.mul(loop.index, g.I64(UNIT_DEPTH)), g.I64(pair * line))
                add_line(sums, [at(b, unit, line, UNIT // 2) for unit in units], k)

    def tile(count: int, first: Value, width: int) -> None:
        columns, own_out = range(width), at(b, out, first, LANES)
        own = [b.load(at(b, at(b, starts, first), panel)) for panel in columns]
        places = {
            (row, panel): at(b, at(b, own_out, row, out_stride), panel * LANES)
            for row in range(count)
            for panel in columns
        }
        sums = {key: cgutils.alloca_once_value(b, g.floats(0.0)) for key in places}
        with b.if_then(resume):
            for key, place in places.items():
                b.store(g.read(b, place, g.FLOATS), sums[key])
        (add_packed if stored == "packed" else add_plain)(sums, own)
        for key, place in places.items():
            g.write(b, place, b.load(sums[key]))

    def passes(count: int) -> None:
        # Sums take at most 24 of AVX-512's 32 registers, and 12 of AVX2's 16. Several panels need
        # more for their weights.
        vectors = 24 if g.has_feature(context, "avx512f") else 4
        width = next((w for w in (4, 2) if count * w <= vectors), 1)
        with cgutils.for_range_slice(b, g.I64(0), needed_panels, g.I64(width)) as (first, _):
            tile(count, first, width)

    for_each_count(b, rows, ROWS, passes)
