"""Which cases of a test every run of CI has time for."""

import pytest


def nightly_except(cases, *in_every_run):
    assert set(in_every_run) <= set(cases)
    return [
        pytest.param(case, marks=() if case in in_every_run else pytest.mark.nightly)
        for case in cases
    ]
