"""What this machine can do at best: float32 multiply-adds, and reads from memory."""

import time
from concurrent.futures import ThreadPoolExecutor

import numba
import numpy as np

from samebits.backends.cpu.runtime.memory import allocate
from samebits.backends.cpu.runtime.simd import as_float32, fma, lane_sum, load, splat


@numba.njit(nogil=True)
def multiply_add_6(count, x):
    """Six independent chains of sixteen lanes, all in registers."""
    by = splat(x)
    a, b, c, d, e, f = splat(1), splat(2), splat(3), splat(4), splat(5), splat(6)
    for _ in range(count):
        a, b, c = fma(by, by, a), fma(by, by, b), fma(by, by, c)
        d, e, f = fma(by, by, d), fma(by, by, e), fma(by, by, f)
    return lane_sum(a + b + c + d + e + f)


@numba.njit(nogil=True)
def multiply_add_12(count, x):
    """AVX-512 needs more chains to keep its units busy, and has the registers."""
    by = splat(x)
    a, b, c, d, e, f = splat(1), splat(2), splat(3), splat(4), splat(5), splat(6)
    g, h, i, j, k, m = splat(7), splat(8), splat(9), splat(10), splat(11), splat(12)
    for _ in range(count // 2):
        a, b, c = fma(by, by, a), fma(by, by, b), fma(by, by, c)
        d, e, f = fma(by, by, d), fma(by, by, e), fma(by, by, f)
        g, h, i = fma(by, by, g), fma(by, by, h), fma(by, by, i)
        j, k, m = fma(by, by, j), fma(by, by, k), fma(by, by, m)
    return lane_sum(a + b + c + d + e + f + g + h + i + j + k + m)


@numba.njit(nogil=True)
def read(address, count, streams):
    values, total, part = as_float32(address), splat(0), count // streams
    for i in range(0, part, 32):
        for stream in range(streams):
            total = total + (
                load(values + (stream * part + i)) + load(values + (stream * part + i + 16))
            )
    return lane_sum(total)


def measure(threads):
    """Multiply-adds a second and bytes a second: the best of several tries."""
    data = allocate((threads, 2**28 // threads), np.float32, huge_pages=True)
    data[:] = 1

    def fastest(work):
        work(data[0])
        times = []
        with ThreadPoolExecutor(threads) as pool:
            for _ in range(8):
                began = time.perf_counter()
                list(pool.map(work, data))
                times.append(time.perf_counter() - began)
        return min(times)

    loops, half = (multiply_add_6, multiply_add_12), np.float32(0.5)
    seconds = min(fastest(lambda _, loop=loop: loop(int(2e7), half)) for loop in loops)
    arithmetic = threads * 96 * 2e7 / seconds
    reading = min(fastest(lambda x, n=n: read(x.ctypes.data, len(x), n)) for n in (1, 2, 4, 8))
    return arithmetic, data.nbytes / reading
