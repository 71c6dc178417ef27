"""A pretended second device. It computes on the CPU, and refuses to meet the CPU's tensors.

It borrows the name "meta", which every build of PyTorch can differentiate on.
"""

import contextlib

import numpy as np
import pytest
import torch
from torch.utils._device import _device_constructors
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from samebits.torch import digests

ELSEWHERE, HOST = torch.device("meta"), torch.device("cpu")
MAY_MIX = ("aten::copy_", "aten::index", "aten::index_put", "aten::index_put_")  # as on a GPU


class Far(torch.Tensor):
    @staticmethod
    def __new__(cls, near):
        far = torch.Tensor._make_wrapper_subclass(
            cls,
            near.shape,
            near.stride(),
            near.storage_offset(),
            dtype=near.dtype,
            device=ELSEWHERE,
        )
        far.near = near
        return far

    @classmethod
    def __torch_dispatch__(cls, operation, types, arguments, keywords=None):
        return _run(operation, arguments, keywords or {}, [])

    def tolist(self):
        return self.near.tolist()

    def __getitem__(self, index):
        return super().__getitem__(_as_tensors(index))

    def __setitem__(self, index, value):
        super().__setitem__(_as_tensors(index), value)


def _as_tensors(index):
    """An index with tensors for its lists and arrays, whose data PyTorch would drop on "meta"."""
    parts = index if isinstance(index, tuple) else (index,)
    return tuple(
        torch.from_numpy(np.array(x)) if isinstance(x, list | np.ndarray) else x for x in parts
    )


class Routing(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.fetched = []  # the bytes of each tensor that came to the host

    def __torch_dispatch__(self, operation, types, arguments, keywords=None):
        return _run(operation, arguments, keywords or {}, self.fetched)


def _run(operation, arguments, keywords, fetched):
    tensors = [x for x in tree_leaves((arguments, keywords)) if isinstance(x, torch.Tensor)]
    is_far, target = any(isinstance(x, Far) for x in tensors), keywords.get("device")
    if not is_far and target != ELSEWHERE:
        return operation(*arguments, **keywords)
    if is_far and operation._schema.name not in MAY_MIX:
        assert all(isinstance(x, Far) or not x.ndim for x in tensors), f"{operation} mixes devices"
    near, named = tree_map_only(Far, lambda x: x.near, (arguments, keywords))
    result = operation(*near, **named | ({"device": HOST} if target else {}))
    if target == HOST:
        fetched.append(result.nbytes)
        return result
    return (
        arguments[0] if operation._schema.is_mutable else tree_map_only(torch.Tensor, Far, result)
    )


@contextlib.contextmanager
def second_device():
    """Yields the list of the sizes of what is brought back to the host."""

    def by_way_of_the_host(make):  # on "meta" these two would drop their data
        def made(data, device=None, **options):
            near = data if isinstance(data, Far) else make(data, device=HOST, **options)
            return near.to(device or torch.empty(0).device)

        return made

    _device_constructors()  # it caches PyTorch's own functions
    with pytest.MonkeyPatch.context() as patch, Routing() as routing:
        for name in ("tensor", "as_tensor"):
            patch.setattr(torch, name, by_way_of_the_host(getattr(torch, name)))
        patch.setattr(digests, "_weights", digests._weights.__wrapped__)
        yield routing.fetched
