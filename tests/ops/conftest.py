"""One conformance suite: each operation, on each back end, against the PyTorch reference."""

import functools
from collections import defaultdict

import pytest
from support import cuda
from support.ops import cpu_bench, cuda_bench

INTERPRETED = ("cuda float16", "cuda float32")
TARGETS = ["cpu float32", "cpu float16"]  # the type is the cache's
TARGETS += INTERPRETED if cuda.INSTALLED else []
TARGETS += ["cuda bfloat16"] if cuda.NATIVE else []  # the interpreter's arithmetic is wrong in it
PARAMS = [pytest.param(x, marks=pytest.mark.slow if "cuda" in x else ()) for x in TARGETS]


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """`make test` takes each CUDA case in one type, by turns. `make test-all` adds the other."""
    places = defaultdict(dict)  # of each test's cases, in order
    for item in items:
        target = getattr(item, "callspec", None) and item.callspec.params.get("make_bench")
        if target in INTERPRETED:
            cases = places[item.path, item.originalname]
            place = cases.setdefault(item.name.replace(target, ""), len(cases))
            if target != INTERPRETED[place % 2]:
                item.add_marker(pytest.mark.full)


@pytest.fixture(scope="module", params=PARAMS)
def make_bench(request):
    device, kind = request.param.split()
    if device == "cpu":
        yield functools.partial(cpu_bench, cache=kind)
    else:
        with cuda.device_or_interpreter():
            yield functools.partial(cuda_bench, kind)


@pytest.fixture
def bench(make_bench):
    return make_bench()
