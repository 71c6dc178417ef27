import math

import numpy as np

from samebits.util import exact


def test_exact_functions_agree_with_libm():
    x = np.r_[np.random.default_rng(0).uniform(-30, 30, 500), 0]
    np.testing.assert_allclose(exact.exp(x), [math.exp(v) for v in x], rtol=1e-13)
    np.testing.assert_allclose(exact.log(np.exp(x)), x, atol=1e-13)
    np.testing.assert_allclose(
        exact.cos_sin(x * 1e5), [np.cos(x * 1e5), np.sin(x * 1e5)], atol=1e-13
    )
    quantiles = exact.normal_quantiles()
    assert abs(quantiles.mean()) < 1e-4 and abs(quantiles.std() - 0.98658) < 1e-4
    assert abs(quantiles).max() < 3
    assert (exact.random_shorts(1, 9, start=7) == exact.random_shorts(1, 16)[7:]).all()
