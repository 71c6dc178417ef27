"""One conformance suite: each operation, on each back end, against the PyTorch reference."""

import functools

import pytest
from support import cuda
from support.ops import cpu_bench, cuda_bench

TARGETS = ["cpu float32", "cpu float16"]  # the type is the cache's
TARGETS += ["cuda float32", "cuda float16"] if cuda.INSTALLED else []
TARGETS += ["cuda bfloat16"] if cuda.NATIVE else []  # the interpreter's arithmetic is wrong in it
MARKS = {
    "cuda float32": pytest.mark.slow,
    "cuda float16": pytest.mark.nightly,
    "cuda bfloat16": pytest.mark.slow,
}
PARAMS = [pytest.param(target, marks=MARKS.get(target, ())) for target in TARGETS]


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
