"""These tests run on a GPU if there is one, and otherwise in Triton's interpreter."""

import importlib.util

import pytest

from samebits.backends.cuda import probe

INSTALLED = all(importlib.util.find_spec(name) for name in probe.OLDEST)
INTERPRET = probe.interpreting() or probe.obstacle() is not None

if INSTALLED:
    # Kernels read the variable as they are defined. Other folders' tests never see it.
    with pytest.MonkeyPatch.context() as importing:
        importing.setenv("TRITON_INTERPRET", str(int(INTERPRET)))
        importlib.import_module("samebits.backends.cuda.backend")
else:
    collect_ignore_glob = ["test_*.py"]  # Triton is published for Linux alone


@pytest.fixture(scope="module", autouse=True)
def interpreter():
    """Also drops two chores that take most of the interpreter's time and change no value.

    It checks integer arithmetic for overflow and discards the verdict, and it patches the
    language anew at each call of a helper, although the kernel's own patch is in force.
    """
    with pytest.MonkeyPatch.context() as patch:
        if INTERPRET:
            from triton.language.semantic import TritonSemantic
            from triton.runtime.interpreter import InterpretedFunction

            def call(helper, *arguments, **named):
                return helper.rewrite()(*arguments, **named)

            patch.setenv("TRITON_INTERPRET", "1")
            patch.setattr(TritonSemantic, "binary_op_sanitize_overflow_impl", lambda *_: None)
            patch.setattr(InterpretedFunction, "__call__", call)
        yield
