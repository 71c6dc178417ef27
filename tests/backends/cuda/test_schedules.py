"""The property test. In the interpreter it has a small model and few steps, but real contexts."""

import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from support.checkpoints import write_model
from support.cuda import NATIVE
from support.schedules import Scale, check_example, scenarios, small_scenarios

if NATIVE:
    SCALE, SCENARIOS = Scale(device="cuda", quantizations=(None,)), small_scenarios()
    del SCENARIOS["int8"], SCENARIOS["int4"]
else:
    SCALE = Scale(
        families=("one layer",),
        device="cuda",
        quantizations=(None,),
        longest=96,
        stems=(0, 70),  # past a split
        max_tokens=(3, 2),
        budgets=(24, 40, 96),
        thresholds=(0,),
        methods=(None,),
        most_requests=1,
    )
    SCENARIOS = scenarios(SCALE)


@pytest.mark.parametrize("name", SCENARIOS)
def test_no_schedule_changes_an_answer(name, folders, tmp_path):
    folders["one layer"] = write_model(tmp_path / "model", "qwen3", num_hidden_layers=1)

    # Shrinking would take longer than the whole check may.
    @settings(max_examples=7 if NATIVE else 2, phases=[Phase.generate])
    @given(st.data())
    def example(data):
        check_example(data, SCENARIOS[name], SCALE, folders, tmp_path / "trace")

    example()
