"""Marks the cases that only `make test-all` runs."""

import pytest


def full_except(cases, *in_every_run):
    assert set(in_every_run) <= set(cases)
    return [
        pytest.param(case, marks=() if case in in_every_run else pytest.mark.full) for case in cases
    ]
