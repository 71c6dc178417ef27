"""CUDA tests run on a GPU if there is one, and otherwise in Triton's interpreter."""

import contextlib
import importlib.util

import pytest

from samebits.backends.cuda.runtime import probe

INSTALLED = all(importlib.util.find_spec(name) for name in probe.OLDEST)  # Triton needs Linux
NATIVE = False

if INSTALLED:
    import torch

    NATIVE = torch.cuda.is_available() and not probe.interpreting()
    # Kernels read the variable as they are defined. Other tests never see it.
    with pytest.MonkeyPatch.context() as importing:
        importing.setenv("TRITON_INTERPRET", "0" if NATIVE else "1")
        importlib.import_module("samebits.backends.cuda.backend")


@contextlib.contextmanager
def device_or_interpreter():
    if NATIVE:
        yield
        return
    from . import shortcuts

    with pytest.MonkeyPatch.context() as patch, shortcuts.taken():
        patch.setenv("TRITON_INTERPRET", "1")
        yield
