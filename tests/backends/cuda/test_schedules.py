"""The property test. In the interpreter it has small models and few steps, but real contexts."""

from dataclasses import replace

import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from support.checkpoints import write_model
from support.cuda import NATIVE
from support.families import CONFIGS, save_family
from support.marks import full_except
from support.schedules import driver
from support.schedules.driver import check_example, lone_engine
from support.schedules.scenarios import (
    adapter_scenarios,
    hybrid_scenarios,
    scenarios,
    small_scenarios,
    window_scenarios,
)
from support.schedules.strategies import ADAPTED, Scale

from samebits.backends.cuda.kernels import attention, matmul
from samebits.engine import gpu_trial

SMALL = Scale(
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
# Float16 would round away nearly every change in the order of a sum.
EXACT = {
    name: replace(scenario, options={"kv_cache_dtype": "float32"})
    for name, scenario in scenarios(SMALL).items()
}
if NATIVE:
    USUAL = Scale(device="cuda", families=(*Scale.families, *CONFIGS))
    ALL = small_scenarios() | window_scenarios() | hybrid_scenarios()
    CASES = {name: (scenario, USUAL) for name, scenario in ALL.items()}
    CASES["adapters"] = adapter_scenarios()["several adapters"], replace(ADAPTED, device="cuda")
else:
    HYBRID = replace(SMALL, families=("small hybrid",), stems=(0, 33), adapters=(3, None))
    CASES = {name: (scenario, SMALL) for name, scenario in EXACT.items()}
    CASES["a hybrid's swaps"] = scenarios(HYBRID)["swaps"], HYBRID


@pytest.fixture(scope="module", autouse=True)
def small_models(folders, tmp_path_factory):
    folders["one layer"] = write_model(tmp_path_factory.mktemp("one"), "qwen3", num_hidden_layers=1)
    sizes = {"num_experts": 3, "num_experts_per_tok": 2}
    folders["small hybrid"] = save_family(tmp_path_factory.mktemp("two"), "qwen3_5_moe", **sizes)


def check(scenario, scale, folders, tmp_path):
    # Shrinking would take longer than the whole check may.
    @settings(
        max_examples=2 if NATIVE or scale is SMALL else 1, phases=[Phase.generate], database=None
    )
    @given(st.data())
    def example(data):
        check_example(data, scenario, scale, folders, tmp_path / "trace")

    example()


@pytest.mark.parametrize("name", full_except(CASES, "chunks"))
def test_no_schedule_changes_an_answer(name, folders, tmp_path):
    check(*CASES[name], folders, tmp_path)


def split_by_rows(launch):
    def faulty(kernel, grid, *arguments, **named):
        if kernel in (attention.attend_to_splits, attention.fold_splits):
            rows = len(arguments[0 if kernel is attention.attend_to_splits else 3])
            named["SPLIT"] *= 1 + (rows > 64)
        launch(kernel, grid, *arguments, **named)

    return faulty


def step_by_rows(launch):
    def faulty(kernel, grid, *arguments, **named):
        if kernel is matmul.multiply and len(arguments[0]) > 64:
            named["K_STEP"] *= 2
        launch(kernel, grid, *arguments, **named)

    return faulty


# A GPU's float32 product is one chain, however long its steps are.
@pytest.mark.full
@pytest.mark.parametrize("plant", [split_by_rows] if NATIVE else [split_by_rows, step_by_rows])
def test_it_fails_if_a_large_batch_sums_in_another_order(plant, folders, tmp_path, monkeypatch):
    """Each fault leaves every value right but for its last bits."""

    def open_faulty(share):
        device = open_device(share)
        device.launch = plant(device.launch)
        return device

    open_device = gpu_trial.open_device
    monkeypatch.setattr(gpu_trial, "open_device", open_faulty)
    monkeypatch.setattr(gpu_trial, "find_fault", lambda config: None)
    monkeypatch.setattr(driver, "lone_engine", lone_engine.__wrapped__)
    with pytest.raises(AssertionError, match="the schedule changed an answer"):
        check(EXACT["chunks"], SMALL, folders, tmp_path)
