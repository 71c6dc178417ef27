"""Runs a list of kernel calls on several threads, without the GIL.

Each call is split into tasks. Threads take numbered tickets for them, and whoever finishes a
call's last task opens the next call. Nobody waits for a thread that holds no task, so a thread
that is asleep or has lost its core delays nothing.
"""

import contextlib
import ctypes
import threading
import weakref
from typing import Any

import llvmlite.binding
import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from ...base import HostJob
from ...specs import Array
from . import codegen as g
from .codegen import Builder, Value
from .jit import compiled, helper
from .memory import allocate
from .simd import Ptr, as_int64, plain

# A call is a row of int64: the kernel's address, its number of tasks, then its arguments.
# A kernel is `kernel(task, tasks, scratch, *arguments)`. A row of zeros ends the list.
MAX_ARGUMENTS = 22
CALL_WORDS = 2 + MAX_ARGUMENTS

# Words of the shared state. Tickets count up for ever, so a stale one can never be taken.
NEXT, LIMIT, CALL, DONE, BUSY, SCRATCH, SCRATCH_BYTES, CLOSED = range(8)
SPINS = 256  # polls between offers of the core to other threads
IDLE_OFFERS = 2000  # offers before an idle worker goes to sleep
TASKS_PER_TURN = 8

llvmlite.binding.add_symbol(
    "samebits_yield", ctypes.cast(ctypes.CDLL(None).sched_yield, ctypes.c_void_p).value
)
offer_core = types.ExternalFunction("samebits_yield", types.int32())


@intrinsic
def _get(typing: Any, word: Any) -> Any:
    return types.int64(word), plain(lambda b, word: b.load_atomic(word, "acquire", 8))


@intrinsic
def _set(typing: Any, word: Any, value: Any) -> Any:
    def emit(b: Builder, word: Value, value: Value) -> None:
        b.store_atomic(value, word, "release", 8)

    return types.void(word, types.int64), plain(emit)


@intrinsic
def _increment(typing: Any, word: Any) -> Any:
    def emit(b: Builder, word: Value) -> Value:
        return b.add(b.atomic_rmw("add", word, g.I64(1), "acq_rel"), g.I64(1))

    return types.int64(word), plain(emit)


@intrinsic
def _take(typing: Any, word: Any, ticket: Any) -> Any:
    def emit(b: Builder, word: Value, ticket: Value) -> Value:
        swap = b.cmpxchg(word, ticket, b.add(ticket, g.I64(1)), "acq_rel", "acquire")
        return b.extract_value(swap, 1)

    return types.boolean(word, types.int64), plain(emit)


@intrinsic
def _invoke(typing: Any, call: Any, task: Any, scratch: Any) -> Any:
    """Pointers and int64 travel alike in every 64-bit C ABI, and spare arguments are ignored."""

    def emit(b: Builder, call: Value, task: Value, scratch: Value) -> None:
        address, tasks, *rest = (b.load(b.gep(call, [g.I64(i)])) for i in range(CALL_WORDS))
        kernel = ir.FunctionType(ir.VoidType(), [g.I64] * (3 + MAX_ARGUMENTS))
        b.call(b.inttoptr(address, kernel.as_pointer()), [task, tasks, scratch, *rest])

    return types.void(call, types.int64, types.int64), plain(emit)


@helper
def _open(state: Ptr, address: int) -> None:
    tasks = as_int64(address)[1]
    if tasks == 0:
        _set(state + BUSY, 0)
    else:
        state[CALL] = address
        _set(state + LIMIT, state[LIMIT] + tasks)


def _work(state: Ptr, thread: int, calls: int, joins: int) -> None:
    """One thread's work loop.

    Thread 0 brings any new calls, and if it `joins` in, it returns when all calls are done. The
    others return once idle.
    """
    if calls:
        _set(state + BUSY, 1)
        _open(state, calls)
    if not joins:
        return
    polls = done = 0
    while _get(state + BUSY) or (thread > 0 and polls < SPINS * IDLE_OFFERS):
        ticket = _get(state + NEXT)
        if ticket < _get(state + LIMIT) and _take(state + NEXT, ticket):
            address, limit = state[CALL], state[LIMIT]
            call = as_int64(address)
            _invoke(call, ticket - limit + call[1], state[SCRATCH] + thread * state[SCRATCH_BYTES])
            if _increment(state + DONE) == limit:
                _open(state, address + 8 * CALL_WORDS)
            polls, done = 0, done + 1
            # On a shared core, leave now rather than be thrown off in the middle of a task.
            if thread > 0 and done % TASKS_PER_TURN == 0:
                offer_core()
        else:
            polls += 1
            if polls % SPINS == 0:
                if thread > 0 and _get(state + CLOSED):
                    return
                offer_core()


@helper
def share(task: int, tasks: int, count: int) -> tuple[int, int]:
    """The start and stop of one task's part of `count` items."""
    return count * task // tasks, count * (task + 1) // tasks


class Threads:
    def __init__(self, count: int) -> None:
        self.count = count
        self._state = allocate((8,), np.int64)
        self._scratch: Array = np.empty((count, 0), np.uint8)
        self._work: Any = compiled(_work, ("int64", "int", "int", "int")).ctypes
        self._address = self._state.ctypes.data_as(self._work.argtypes[0])
        self._wake_locks = [threading.Lock() for _ in range(count - 1)]
        workers = [
            threading.Thread(
                target=_serve,
                args=(self._work, self._address, number, wake_lock),
                name=f"samebits-{number}",
                daemon=True,
            )
            for number, wake_lock in enumerate(self._wake_locks, 1)
        ]
        for worker in workers:
            worker.start()
        self.close = weakref.finalize(self, _stop, workers, self._wake_locks, self._state)

    @property
    def tasks_done(self) -> int:
        """How many tasks have finished. Any thread may ask, even during a run."""
        return int(self._state[DONE])

    def run(self, calls: int, scratch_bytes: int, meanwhile: HostJob | None = None) -> None:
        """Run the list at address `calls`, with that much private memory for each thread.

        The other threads start at once, and the caller joins them after it has done `meanwhile`.
        """
        if scratch_bytes > self._scratch.shape[1]:
            self._scratch = allocate((self.count, 1 << scratch_bytes.bit_length()), np.uint8)
            self._state[SCRATCH] = self._scratch.ctypes.data
            self._state[SCRATCH_BYTES] = self._scratch.shape[1]
        _wake(self._wake_locks)
        if not meanwhile:
            self._work(self._address, 0, calls, True)
            return
        try:
            self._work(self._address, 0, calls, False)
            meanwhile()
        finally:  # the other threads are using the caller's memory
            self._work(self._address, 0, 0, True)


def _serve(work: Any, state: Any, number: int, wake_lock: Any) -> None:
    while not state[CLOSED] and wake_lock.acquire():
        work(state, number, 0, True)


def _wake(wake_locks: list[Any]) -> None:
    for wake_lock in wake_locks:
        if wake_lock.locked():
            wake_lock.release()


def _stop(workers: list[threading.Thread], wake_locks: list[Any], state: Array) -> None:
    state[CLOSED] = 1
    _wake(wake_locks)
    for worker in workers:
        with contextlib.suppress(RuntimeError):  # the garbage collector may call this on a worker
            worker.join()
