"""Chooses the instructions for quantised products.

Few machines have the fastest ones, so each CPU tries them against the portable kernel before it
uses them. Integer sums are exact, so the choice changes no bit.
"""

import functools
import logging
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numba.core.registry import cpu_target

from ..blocks import BLOCK, BlockFormat
from ..specs import Array
from .kernels import amx, dots, quantized, terms
from .kernels.chain import PANELS
from .kernels.layouts import name_of, span_type
from .runtime.memory import GROUP, allocate
from .runtime.program import Formatted, Input, Program
from .runtime.threads import Threads

log = logging.getLogger(__name__)

MANY_ROWS = 8  # from so many rows for each expert on, decoding the weights only once pays
TRIAL_INPUTS, TRIAL_ROWS = 1024, (*range(1, amx.ROWS + 1), 37)


class Instructions(NamedTuple):
    linear: Callable[..., None]
    suffix: str  # ends the format's name, by which kernels are compiled


PORTABLE = Instructions(quantized.linear, "")
FUSED = Instructions(quantized.linear, terms.FUSED)
TILED = Instructions(
    quantized.expanding_linear(amx.tiled_dots, amx.ROWS), terms.EXPANDED + terms.TILED
)
EXPANDING = quantized.expanding_linear(dots.dots, dots.ROWS)


@functools.cache
def for_few_rows(form: BlockFormat) -> Instructions:
    has_fused = dots.fused_instruction(cpu_target.target_context, form)
    return FUSED if has_fused and sums_agree(FUSED, form) else PORTABLE


@functools.cache
def for_many_rows(form: BlockFormat) -> Instructions:
    if form.table != "float8" and amx.is_usable() and sums_agree(TILED, form):
        return TILED
    few = for_few_rows(form)
    # A basic format decodes as fast as its expansion is read.
    return few if form.is_basic else Instructions(EXPANDING, few.suffix + terms.EXPANDED)


def sums_agree(instructions: Instructions, form: BlockFormat) -> bool:
    if _trial(instructions, form) == _portable_sums(form):
        return True
    log.warning("This CPU's dot-product instructions give wrong sums, so they are not used")
    return False


@functools.cache
def _portable_sums(form: BlockFormat) -> bytes:
    return _trial(PORTABLE, form)


def _trial(instructions: Instructions, form: BlockFormat) -> bytes:
    """Products of random codes and activations, at every height of a tile."""
    program, sums = trial_program(instructions, form)
    found = []
    for rows in TRIAL_ROWS:
        program.run([rows])
        found.append(sums.tobytes())
    return b"".join(found)


def trial_program(instructions: Instructions, form: BlockFormat) -> tuple[Program, Array]:
    """A product whose input is its number of rows, and the array that it fills."""
    random = np.random.default_rng(0)
    span = span_type(form)
    name = name_of(form) + instructions.suffix
    weights = allocate((PANELS, TRIAL_INPUTS // form.span * span.itemsize), np.uint8)
    weights[:] = random.integers(0, 256, weights.shape, np.uint8)
    for factor in filter(form.has, ("scales", "offsets")):
        weights.view(span)[factor] = 1
    x = random.standard_normal((max(TRIAL_ROWS), TRIAL_INPUTS), np.float32)
    words = TRIAL_INPUTS // BLOCK * terms.terms_named(name).activation_words
    rounded, sums = np.zeros((len(x), words), np.float32), np.zeros((len(x), GROUP), np.float32)
    rows, pointer, zeros = Input(0, "int"), Formatted(weights, name), np.zeros(GROUP, np.float32)
    program = Program(Threads(1))
    program.call(
        quantized.round_rows, 1, rows, x, TRIAL_INPUTS, TRIAL_INPUTS, pointer, rounded, words
    )
    program.call(
        instructions.linear,
        1,
        *(rows, 1, np.zeros(1, np.int32), np.zeros(1, np.int64), rounded, words),
        *(pointer, 1, TRIAL_INPUTS // BLOCK, weights.shape[1]),
        *(zeros, 0, zeros, 0, zeros, sums, sums, GROUP),  # no adapter, bias or activation
        scratch_bytes=quantized.SCRATCH_BYTES,
    )
    return program, sums
