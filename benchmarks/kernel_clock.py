"""Times each CPU kernel, by running a recorded list one call at a time."""

import ctypes
import time
from collections import Counter
from contextlib import ExitStack
from unittest.mock import patch

import numpy as np

from samebits.backends.cpu.runtime import program
from samebits.backends.cpu.runtime.threads import CALL_WORDS, Threads


class KernelClock(ExitStack):
    """`seconds` is by kernel, for engines that are made within the context."""

    def __enter__(self):
        self.seconds, kernels = Counter(), {}
        compiled, run = program.compiled, Threads.run
        alone = np.zeros(2 * CALL_WORDS, np.int64)
        address, size = alone.ctypes.data, 8 * CALL_WORDS

        def noting(kernel, parameters):
            kernels[compiled(kernel, parameters).address] = kernel
            return compiled(kernel, parameters)

        def one_by_one(threads, calls, scratch_bytes, meanwhile=None):
            if meanwhile:
                meanwhile()
            while ctypes.memmove(address, calls, size) and alone[0]:
                began = time.perf_counter()
                run(threads, address, scratch_bytes)
                self.seconds[kernels[alone[0]]] += time.perf_counter() - began
                calls += size

        self.enter_context(patch.object(program, "compiled", noting))
        self.enter_context(patch.object(Threads, "run", one_by_one))
        return self
