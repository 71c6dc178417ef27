"""Kernels that exchange finished numbers between ranks. They only copy."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from ..runtime.codegen import Builder, Value
from ..runtime.simd import Ptr, as_int32, load, plain, store
from ..runtime.threads import SPINS, offer_core, share

# The words of `library`: two of MPI's functions, its handles, and this rank's place.
START, TEST, FLOAT, COMMUNICATOR, RANK, RANKS = range(6)
REQUEST, IS_DONE, STATUS, COUNTS = 0, 4, 8, 32  # int32 words of the scratch


def scratch_bytes(ranks: int) -> int:
    return 4 * (COUNTS + 2 * ranks)


@intrinsic
def _call_c(typing: Any, address: Any, arguments: Any) -> Any:
    """Call a C function with a tuple of integers and pointers."""
    count = len(arguments)

    def emit(b: Builder, address: Value, arguments: Value) -> None:
        values = [b.extract_value(arguments, nth) for nth in range(count)]
        function = ir.FunctionType(ir.IntType(32), [value.type for value in values])
        b.call(b.inttoptr(address, function.as_pointer()), values)

    return types.void(types.int64, arguments), plain(emit)


def all_gather(
    task: int, tasks: int, scratch: Ptr, rows: int, library: Ptr, strides: Ptr, x: Ptr, parts: Ptr
) -> None:
    """Put every rank's rows end to end in `parts`. MPI's own wait would never offer the core."""
    words, ranks, total = as_int32(scratch), library[RANKS], 0
    counts, starts = words + COUNTS, words + (COUNTS + ranks)
    for rank in range(ranks):
        counts[rank], starts[rank] = rows * strides[rank], total
        total += rows * strides[rank]
    own, kind, request = rows * strides[library[RANK]], library[FLOAT], words + REQUEST
    everyone = library[COMMUNICATOR]
    _call_c(library[START], (x, own, kind, parts, counts, starts, kind, everyone, request))
    words[IS_DONE] = polls = 0
    while not words[IS_DONE]:
        _call_c(library[TEST], (request, words + IS_DONE, words + STATUS))
        polls += 16
        if polls % SPINS == 0:
            offer_core()


def join_parts(
    task: int,
    tasks: int,
    scratch: Ptr,
    rows: int,
    ranks: int,
    strides: Ptr,
    bounds: Ptr,
    parts: Ptr,
    out: Ptr,
    stride: int,
) -> None:
    """Put the ranks' columns side by side. Each rank's overwrite what the one before ran over."""
    start, stop = share(task, tasks, rows)
    for row in range(start, stop):
        part = parts
        for rank in range(ranks):
            source, target = part + row * strides[rank], out + (row * stride + bounds[rank])
            for i in range(0, bounds[rank + 1] - bounds[rank], 16):
                store(target + i, load(source + i))
            part = part + rows * strides[rank]


def own_ids(
    task: int, tasks: int, scratch: Ptr, rows: int, ids: Ptr, start: int, stop: int, out: Ptr
) -> None:
    """Each id's row in a rank's part of a table. Another rank's id gets any row."""
    for row in range(rows):
        out[row] = ids[row] - start if start <= ids[row] < stop else 0


def pick_owners(
    task: int,
    tasks: int,
    scratch: Ptr,
    rows: int,
    ids: Ptr,
    bounds: Ptr,
    width: int,
    parts: Ptr,
    out: Ptr,
    stride: int,
) -> None:
    """Take each looked-up row from the rank whose part of the table has its id."""
    start, stop = share(task, tasks, rows)
    for row in range(start, stop):
        rank = 0
        while ids[row] >= bounds[rank + 1]:
            rank += 1
        for i in range(0, width, 16):
            store(out + (row * stride + i), load(parts + ((rank * rows + row) * stride + i)))
