"""Elementary functions with the same bits everywhere.

NumPy's own follow the platform's libm and instruction set. These use only + - * / on float64,
which IEEE 754 defines exactly, and are good to about 1e-15.
"""

import functools
import math
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

Floats = NDArray[np.float64]
LN2 = 0.6931471805599453
# pi / 2 in two parts; the first has 27 bits, so its multiples are exact up to 2**26.
HALF_PI_HIGH, HALF_PI_LOW = 1.570796325802803, 9.920935796805404e-10


def _polynomial(x: Floats, coefficients: list[float]) -> Floats:
    total = np.zeros_like(x)
    for coefficient in reversed(coefficients):
        total = total * x + coefficient
    return total


def exp(x: ArrayLike) -> Floats:
    clipped = np.clip(np.asarray(x, np.float64), -700, 700)
    n = np.rint(clipped / LN2)
    series = _polynomial(clipped - n * LN2, [1 / math.factorial(i) for i in range(14)])
    return np.ldexp(series, n.astype(np.int32))


def log(x: ArrayLike) -> Floats:
    fraction, exponent = np.frexp(np.asarray(x, np.float64))
    s = (fraction - 1) / (fraction + 1)
    return 2 * s * _polynomial(s * s, [1 / odd for odd in range(1, 36, 2)]) + exponent * LN2


def cos_sin(x: ArrayLike) -> tuple[Floats, Floats]:
    angle = np.asarray(x, np.float64)
    turns = np.rint(angle / (math.pi / 2))
    r = angle - turns * HALF_PI_HIGH - turns * HALF_PI_LOW
    cos = _polynomial(-r * r, [1 / math.factorial(i) for i in range(0, 18, 2)])
    sin = r * _polynomial(-r * r, [1 / math.factorial(i) for i in range(1, 18, 2)])
    quadrant = turns.astype(np.int64) % 4
    return np.choose(quadrant, [cos, -sin, -cos, sin]), np.choose(quadrant, [sin, cos, -sin, -cos])


@functools.cache
def normal_quantiles() -> Floats:
    """65,536 equally likely values of a standard normal that is cut off at three deviations."""
    grid = (np.arange(1 << 17) + 0.5) * (6 / (1 << 17)) - 3
    mass = np.cumsum((exp(-grid * grid / 2) * (1 << 24)).astype(np.int64))
    return grid[np.searchsorted(mass << 17, np.arange(1, 1 << 17, 2) * mass[-1])]


def random_shorts(seed: int, count: int, start: int = 0) -> NDArray[Any]:
    """A stretch of a seeded stream of uint16. NumPy keeps PCG64's raw output stable."""
    generator, skip = np.random.PCG64(seed).advance(start // 4), start % 4
    return generator.random_raw((skip + count + 3) // 4).view("<u2")[skip : skip + count]
