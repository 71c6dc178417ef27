import gc
import re
import shutil
import signal
from collections import defaultdict

import pytest
from hypothesis import HealthCheck, Phase, settings
from hypothesis.internal.conjecture import providers
from support.checkpoints import LOOPED, REAL, TINY, write_model
from support.families import CONFIGS, COSTLY, save_family
from support.goldens import HIDDEN, INNER
from support.heads import add_mtp, write_eagle3
from support.images import VISION, save_vision_family
from support.pooling import ENCODERS, save_with_head

from samebits import LLM

# By default every run tries the same examples. `make test-random` tries new ones, and shrinks.
UNHURRIED = {"deadline": None, "suppress_health_check": list(HealthCheck)}
settings.register_profile(
    "fixed", derandomize=True, phases=[Phase.explicit, Phase.generate], **UNHURRIED
)
settings.register_profile("random", derandomize=False, print_blob=True, **UNHURRIED)
settings.load_profile("fixed")
# Hypothesis also draws the literals of whichever source modules are loaded. A test's examples would
# then depend on the tests that its process happened to run before it.
providers.is_local_module_file = lambda path: False

# A script's background job starts with Ctrl-C ignored, and would hand that on to every child.
signal.signal(signal.SIGINT, signal.default_int_handler)


SAMPLE = 3
LEFT_OUT = {*COSTLY, "nemotron_h_moe", "qwen3_vl", "qwen3_vl_moe", "gemma3_vl"}


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Give `make test` a few evenly spread cases of each test, and leave the rest to `test-all`.

    Cases that are marked `main` always run. No other case of a costly family does.
    """
    grids = defaultdict(list)
    for item in items:
        if item.get_closest_marker("main") or item.get_closest_marker("full"):
            continue
        test, _, case = item.nodeid.partition("[")
        if LEFT_OUT & set(re.findall(r"\w+", case)):
            item.add_marker(pytest.mark.full)
        else:
            grids[test].append(item)
    for cases in grids.values():
        sample = {nth * len(cases) // SAMPLE for nth in range(SAMPLE)}
        for index, item in enumerate(cases):
            if index not in sample:
                item.add_marker(pytest.mark.full)


def pytest_collection_finish():
    gc.collect()
    gc.freeze()  # or every full collection walks all of PyTorch and transformers


def pytest_sessionfinish():
    gc.unfreeze()  # or Triton reports its frozen objects as leaks


class Folders(dict):
    """A tiny checkpoint of each family, and a "stranger": another Llama.

    There are also "wide FAMILY", "FAMILY with mtp" and "eagle3 for FAMILY".
    """

    def __init__(self, factory):
        super().__init__({family: TINY / family for family in LOOPED})
        self.factory = factory

    def __missing__(self, name):
        family, folder = name.removeprefix("wide "), self.factory.mktemp("model")
        sizes = {"hidden_size": HIDDEN, "intermediate_size": INNER} if family != name else {}
        if (target := name.removeprefix("eagle3 for ")) != name:
            self[name] = write_eagle3(folder, self[target])
        elif (target := name.removesuffix(" with mtp")) != name:
            self[name] = add_mtp(save_family(folder, target), CONFIGS[target])
        elif family in CONFIGS:
            self[name] = save_family(folder, family, **sizes)
        elif family in VISION:
            self[name] = save_vision_family(folder, family)
        elif family in ENCODERS:
            self[name] = save_with_head(folder, family)
        elif family == "stranger":
            self[name] = write_model(folder, seed=1)
        else:
            self[name] = write_model(folder, family, **sizes)
        return self[name]


@pytest.fixture(scope="session")
def folders(tmp_path_factory):
    return Folders(tmp_path_factory)


@pytest.fixture(scope="session")
def tiny(folders):
    return folders["llama"]


@pytest.fixture
def copy(tiny, tmp_path):
    """A tiny Llama to edit or break."""
    return shutil.copytree(tiny, tmp_path / "model")


@pytest.fixture
def llm(tiny):
    with LLM(tiny, block_size=4) as opened:
        yield opened


@pytest.fixture(scope="session")
def real():
    with LLM(REAL) as opened:
        yield opened
