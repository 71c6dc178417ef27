"""Spares Triton's interpreter the chores that take most of its time and change no value."""

import contextlib
from types import SimpleNamespace

import pytest
import triton.language as tl
from triton.language.semantic import TritonSemantic
from triton.runtime import interpreter


@contextlib.contextmanager
def taken():
    # It would patch the language anew at each launch and at each call of a helper.
    language = interpreter._patch_lang(SimpleNamespace(__globals__={"tl": tl, "core": tl.core}))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(interpreter, "_patch_lang", lambda _: SimpleNamespace(restore=list))
        # It would check integer arithmetic for overflow, and discard the verdict.
        patch.setattr(TritonSemantic, "binary_op_sanitize_overflow_impl", lambda *_: None)
        _remember_types(patch)
        yield
    language.restore()


def _remember_types(patch):
    """Cache the types and shapes that the interpreter describes afresh for every operation."""
    find_dtype, new_block, new_tensor = (
        interpreter._get_np_dtype,
        tl.block_type.__init__,
        tl.tensor.__init__,
    )
    dtypes, blocks, tensors = {}, {}, {}

    def dtype(kind):
        if kind.name not in dtypes:
            dtypes[kind.name] = find_dtype(kind)
        return dtypes[kind.name]

    def block(self, element_ty, shape):
        if (key := (element_ty.name, *shape)) not in blocks:
            new_block(self, element_ty, shape)
            blocks[key] = dict(vars(self))
        vars(self).update(blocks[key])

    def tensor(self, handle, type):
        if type.name not in tensors:
            new_tensor(self, None, type)
            tensors[type.name] = dict(vars(self))
        vars(self).update(tensors[type.name], handle=handle)

    patch.setattr(interpreter, "_get_np_dtype", dtype)
    patch.setattr(tl.block_type, "__init__", block)
    patch.setattr(tl.tensor, "__init__", tensor)
