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

Sums = list[list[Value]]  # indexed by row and panel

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
    whole cache line; their depth is even.
    """
    stored, size = panels.dtype.stored, types.int64
    # A constant step gets its own copy of the function, which has enough registers for six rows.
    pitch = step if isinstance(step, types.IntegerLiteral) else size
    name = f"chain_{stored}_{getattr(pitch, 'literal_value', 'any')}"

    def emit(context: Any, b: Builder, sig: Any, args: Any) -> None:
        call_outlined(b, name, args, lambda b, *a: Chain(context, b, stored, a).emit())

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
    """Prefetches four streams in turn, since memory serves several streams a third
    faster than one.
    """

    def __init__(self, b: Builder, starts: Value, pace: Value) -> None:
        self._b, self._pace = b, pace
        self._gap = b.sub(*(b.ptrtoint(b.extract_value(starts, i), g.I64) for i in (1, 0)))
        self._next = [
            cgutils.alloca_once_value(b, b.extract_value(starts, i)) for i in range(PANELS)
        ]

    def __call__(self) -> None:
        b = self._b
        first, *others = map(b.load, self._next)
        g.prefetch(b, first)
        for slot, pointer in zip(self._next, [*others, b.gep(first, [self._pace])], strict=True):
            b.store(pointer, slot)

    def two(self) -> None:
        """Prefetch as two calls would, in fewer registers. The streams must be evenly spaced."""
        b, (first, _, third, _) = self._b, self._next
        now = b.load(first)
        g.prefetch(b, now)
        g.prefetch(b, b.gep(b.bitcast(now, g.I8.as_pointer()), [self._gap]))
        b.store(b.load(third), first)
        b.store(b.gep(now, [self._pace]), third)


class Chain:
    """Emits the body of `chain`."""

    def __init__(self, context: Any, b: Builder, stored: str, args: abc.Sequence[Value]) -> None:
        self.context, self.b, self.stored = context, b, stored
        self.x, self.x_stride, self.rows, self.panels, self.columns, self.step = args[:6]
        self.depth, self.out, self.out_stride, self.resume, ahead, ahead_step = args[6:]
        self.pair = 2 if stored == "bfloat16" else 1
        self.prefetch = Prefetcher(b, ahead, b.mul(ahead_step, g.I64(self.pair)))

    def emit(self) -> None:
        b = self.b
        needed_panels = b.udiv(b.add(self.columns, g.I64(LANES - 1)), g.I64(LANES))
        # Sums take at most 24 of AVX-512's 32 registers, and 12 of AVX2's 16. Several panels need
        # more for their weights.
        vectors = 24 if g.has_feature(self.context, "avx512f") else 4

        def passes(count: int) -> None:
            width = next((w for w in (4, 2) if count * w <= vectors), 1)
            with cgutils.for_range_slice(b, g.I64(0), needed_panels, g.I64(width)) as (first, _):
                self._tile(count, first, width)

        for_each_count(b, self.rows, ROWS, passes)

    def add_all(self, sums: Sums, first: Value, width: int) -> None:
        """Add every term, for `width` panels from `first` on."""
        b, starts = self.b, self.some_of(self.panels, first, width)
        with cgutils.for_range_slice(b, g.I64(0), self.depth, g.I64(self.pair)) as (k, _):
            for _ in starts:
                self.prefetch()
            for half in range(self.pair):
                self.add(sums, dict(enumerate(at(b, x, k, self.step) for x in starts)), k, half)
                g.keep_order(b)

    def add(self, sums: Sums, lines: dict[int, Value], k: Value, half: int) -> None:
        """Add the terms at k + half. A panel's line of weights is a vector, or a pointer to one."""
        b, weights = self.b, {panel: self._widen(line, half) for panel, line in lines.items()}
        for row, row_sums in enumerate(sums):
            value = g.splat(b, b.load(at(b, at(b, at(b, self.x, row, self.x_stride), k), half)))
            for panel, weight in weights.items():
                b.store(self.fma(value, weight, b.load(row_sums[panel])), row_sums[panel])

    def fma(self, value: Value, weight: Value, total: Value) -> Value:
        return g.fma(self.b, value, weight, total)

    def some_of(self, pointers: Value, first: Value, count: int) -> list[Value]:
        b = self.b
        table = b.bitcast(
            cgutils.alloca_once_value(b, pointers), pointers.type.element.as_pointer()
        )
        return [b.load(at(b, at(b, table, first), i)) for i in range(count)]

    def _tile(self, count: int, first: Value, width: int) -> None:
        b, out = self.b, at(self.b, self.out, first, LANES)
        sums = [
            [cgutils.alloca_once_value(b, g.floats(0.0)) for _ in range(width)]
            for _ in range(count)
        ]
        places = [
            (total, at(b, at(b, out, row, self.out_stride), panel * LANES))
            for row, row_sums in enumerate(sums)
            for panel, total in enumerate(row_sums)
        ]
        with b.if_then(self.resume):
            for total, place in places:
                b.store(g.read(b, place, g.FLOATS), total)
        self.add_all(sums, first, width)
        for total, place in places:
            g.write(b, place, b.load(total))

    def _widen(self, line: Value, half: int) -> Value:
        b = self.b
        if self.pair == 1:
            return g.widen(self.context, b, line, self.stored)
        both = line if line.type == g.WORDS else g.read(b, line, g.WORDS)
        bits = b.and_(both, g.words(-65536)) if half else b.shl(both, g.words(16))
        return b.bitcast(bits, g.FLOATS)
