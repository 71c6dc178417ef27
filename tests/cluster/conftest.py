import os
import secrets
import tempfile
from concurrent.futures import ThreadPoolExecutor
from importlib.util import find_spec
from unittest import mock

import pytest
from support.checkpoints import write_model
from support.network import sealed, unavailable


@pytest.fixture(scope="module")
def namespace():
    """Whatever starts Ray, or talks to it, must ask for this first."""
    if not find_spec("ray"):
        unavailable("Ray is not installed")
    # pytest's own folders have paths too long for Ray's sockets.
    with sealed(), tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        settings = {"RAY_TMPDIR": folder, "RAY_USAGE_STATS_ENABLED": "0", "HF_HUB_OFFLINE": "1"}
        settings |= {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex()}
        # Other work on the machine must neither starve replicas nor make Ray kill them.
        settings |= {"RAY_worker_niceness": "0", "RAY_memory_monitor_refresh_ms": "0"}
        # The Hub's client read its variable on import. `make test` has downloaded the real model.
        offline = mock.patch("huggingface_hub.constants.HF_HUB_OFFLINE", True)
        with mock.patch.dict(os.environ, settings), offline:
            yield


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("plain"), max_position_embeddings=200_000)


@pytest.fixture
def pool():
    threads = ThreadPoolExecutor(8)
    yield threads
    threads.shutdown(wait=False)
