"""Chooses the instructions for quantised products.

Few machines have the fastest ones, so each CPU tries them against the portable kernel before it
uses them. Integer sums are exact, so the choice changes no bit.
"""

import functools
import logging
import timeit
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numba.core.registry import cpu_target

from ..blocks import BLOCK, BlockFormat
from ..ops import Array
from .kernels import amx, dots, quantized
from .kernels.chain import PANELS
from .kernels.layouts import name_of, span_type
from .runtime.memory import GROUP, allocate
from .runtime.program import Formatted, Program
from .runtime.threads import Threads

log = logging.getLogger(__name__)

TRIAL_INPUTS = 1024


class Instructions(NamedTuple):
    linear: Callable[..., None]
    suffix: str  # ends the format's name, by which kernels are compiled


PORTABLE = Instructions(quantized.linear, "")
FUSED = Instructions(quantized.linear, dots.FUSED)
TILED = Instructions(quantized.linear_around(amx.tiled_dots, amx.ROWS), amx.TILED)


@functools.cache
def for_few_rows(form: BlockFormat) -> Instructions:
    has_fused = dots.fused_instruction(cpu_target.target_context, form)
    return FUSED if has_fused and sums_agree(FUSED, form) else PORTABLE


@functools.cache
def for_many_rows(form: BlockFormat) -> Instructions:
    """The tile instructions, if they are right and also faster."""
    others = for_few_rows(form)
    if form.table == "float8" or not amx.is_usable() or not sums_agree(TILED, form):
        return others
    return min(others, TILED, key=lambda choice: _seconds(choice, form))


def sums_agree(instructions: Instructions, form: BlockFormat) -> bool:
    for rows in (*range(1, amx.ROWS + 1), 37):
        programs, sums = zip(
            *(_trial(x, form, rows) for x in (PORTABLE, instructions)), strict=True
        )
        for program in programs:
            program.run()
        if sums[0].tobytes() != sums[1].tobytes():
            log.warning("This CPU's dot-product instructions give wrong sums, so they are not used")
            return False
    return True


def _seconds(instructions: Instructions, form: BlockFormat) -> float:
    program, _sums = _trial(instructions, form, 4 * amx.ROWS)
    return min(timeit.repeat(program.run, number=1, repeat=20))


def _trial(instructions: Instructions, form: BlockFormat, rows: int) -> tuple[Program, Array]:
    """A product of random codes and activations, and the array that it fills."""
    random, span = np.random.default_rng(0), span_type(form)
    inputs = max(TRIAL_INPUTS, form.span)
    weights = allocate((PANELS, inputs // form.span * span.itemsize), np.uint8)
    weights[:] = random.integers(0, 256, weights.shape, np.uint8)
    for name in filter(form.has, ("scales", "offsets")):
        weights.view(span)[name] = 1
    shape = (rows, inputs // BLOCK, 4 * dots.activation_words(form))
    x = random.integers(-127, 128, shape, np.int8).view(np.float32)
    x[..., dots.integer_words(form) :] = 1
    sums, zeros = np.zeros((rows, GROUP), np.float32), np.zeros(GROUP, np.float32)
    program = Program(Threads(1))
    program.call(
        instructions.linear,
        1,
        *(rows, 1, np.zeros(1, np.int32), x, x[0].size),
        *(Formatted(weights, name_of(form) + instructions.suffix), 1, shape[1], weights.shape[1]),
        *(zeros, 0, zeros, 0, zeros, sums, sums, GROUP),  # no adapter, bias or activation
        scratch_bytes=quantized.SCRATCH_BYTES,
    )
    return program, sums
