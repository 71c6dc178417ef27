"""Each kind of RoPE against transformers."""

import pytest
from support.checkpoints import write_model
from support.reference import assert_like_transformers

TRAINED = {"original_max_position_embeddings": 128}
ROPES = [
    {"rope_type": "default"},
    {"type": "dynamic", "factor": 4.0},
    {"type": "linear", "factor": 4.0},
    {
        "rope_type": "llama3",
        "factor": 8.0,
        "low_freq_factor": 1.0,
        "high_freq_factor": 4.0,
        **TRAINED,
    },
    {"type": "yarn", "factor": 4.0, **TRAINED},
    {
        "rope_type": "yarn",
        "factor": 4.0,
        "beta_fast": 8,
        "beta_slow": 2,
        "truncate": False,
        **TRAINED,
    },
    {"rope_type": "yarn", "factor": 4.0, "mscale": 1.0, "mscale_all_dim": 0.5, **TRAINED},
    {"rope_type": "yarn", "factor": 2.0, "attention_factor": 0.8},
]


@pytest.mark.parametrize("rope", ROPES, ids=str)
@pytest.mark.parametrize("layout", ["rope_scaling", "rope_parameters"])
def test_rope_on_a_long_prompt(tmp_path, rope, layout):
    base = {"rope_theta": 500000.0}
    changes = {layout: rope} | base if layout == "rope_scaling" else {layout: rope | base}
    assert_like_transformers(write_model(tmp_path, **changes), length=480)


def test_a_setting_that_transformers_does_not_know_is_reported_once(tmp_path, caplog):
    rope = {"rope_type": "yarn", "factor": 4.0, "attn_factor": 0.878, **TRAINED}
    assert_like_transformers(write_model(tmp_path, "qwen3", rope_scaling=rope), length=200)
    assert caplog.text.count("attn_factor in config.json is ignored") == 1
