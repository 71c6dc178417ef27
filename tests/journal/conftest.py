import pytest
from support.checkpoints import write_model

from samebits import LLM


@pytest.fixture(scope="package")
def model(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("model"), max_position_embeddings=16384)


@pytest.fixture
def record(tmp_path):
    return tmp_path / "runs"


@pytest.fixture
def recording(model, record):
    with LLM(model, record=record) as llm:
        yield llm
