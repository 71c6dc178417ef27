import os
import shutil

import pytest
from hypothesis import HealthCheck, settings
from support.checkpoints import LOOPED, ORDINARY, REAL, TINY, write_model

from samebits import LLM

os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"

# By default every run tries the same examples. `make test-random` tries new ones.
UNHURRIED = {"deadline": None, "suppress_health_check": list(HealthCheck)}
settings.register_profile("fixed", derandomize=True, **UNHURRIED)
settings.register_profile("random", derandomize=False, print_blob=True, **UNHURRIED)
settings.load_profile("fixed")


@pytest.fixture(scope="session")
def folders(tmp_path_factory):
    """A tiny checkpoint of each family, and a Llama with other weights."""
    written = {x: write_model(tmp_path_factory.mktemp(x), x) for x in ORDINARY}
    written["stranger"] = write_model(tmp_path_factory.mktemp("stranger"), seed=1)
    return written | {family: TINY / family for family in LOOPED}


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
