"""Settings in config.json that are refused by name."""

import pytest
from support.checkpoints import edit_json

from samebits import LLM


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (
            {"architectures": ["BloomForCausalLM"], "model_type": "bloom"},
            "unknown architecture.*BloomForCausalLM",
        ),
        ({"hidden_act": "mish"}, "hidden_act"),
        ({"quantization_config": {"quant_method": "bitsandbytes"}}, "quant_method"),
        ({"architectures": ["LlamaForQuestionAnswering"]}, "unknown architecture"),
        ({"rope_scaling": {"type": "su", "factor": 2}}, "rope_scaling.type .*su"),
        ({"rope_parameters": {"rope_type": "axial"}}, "axial"),
        ({"rope_parameters": {"mrope_section": [2, 4]}}, "mrope_section"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"rope_interleaved": True}, "rope_interleaved"),
        ({"num_key_value_heads": 3}, "num_key_value_heads"),
        ({"hidden_size": "100"}, "hidden_size"),
    ],
)
def test_settings_that_are_not_implemented_are_refused_by_name(copy, changes, message):
    edit_json(copy / "config.json", **changes)
    with pytest.raises(ValueError, match=message):
        LLM(copy)
