"""The promise within a release. `support/schedules/` describes the examples."""

from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.families import CONFIGS
from support.images import VISION
from support.schedules.driver import check_example
from support.schedules.scenarios import (
    Scenario,
    adapter_scenarios,
    everything_scenario,
    head_scenarios,
    hybrid_scenarios,
    image_scenarios,
    mixed_scenarios,
    request,
    scenarios,
    small_scenarios,
    window_scenarios,
)
from support.schedules.strategies import ADAPTED, EVERYTHING, MIXED, SEEING, STEMS, Scale

SMALL = small_scenarios() | window_scenarios() | hybrid_scenarios()
# Sums deeper than one run along K, and contexts past several attention groups.
WIDE_AND_LONG = Scale(
    families=("wide llama", "wide qwen3", "wide gpt_oss", "wide qwen3_5"),
    longest=320,
    stems=(0, 63, 130, 260),
    max_tokens=(6, 1, 12),
    budgets=(7, 16, 49, 64, 200, 512, None),
    thresholds=(0, 0, 47),
    most_requests=3,
)
LARGE = scenarios(WIDE_AND_LONG) | {
    "long chunks": Scenario(
        events=("chunk of over 48 rows", "long context"),
        opening=(request(STEMS[0][:260], prompt_logprobs=0),),
        schedule={"max_num_batched_tokens": 100, "threshold": 0},
    ),
    "samples behind one prompt": Scenario(
        events=("decodes behind a shared prefix",),
        opening=(request(STEMS[0][:130], n=4, temperature=1, seed=0, max_tokens=6),),
        schedule={"max_num_seqs": 8, "spare_blocks": 100},
    ),
}


def check(scenario, scale, folders, tmp_path, examples):
    @settings(max_examples=examples)
    @given(st.data())
    def example(data):
        check_example(data, scenario, scale, folders, tmp_path / "trace")

    example()


@pytest.mark.parametrize("name", SMALL)
@pytest.mark.parametrize("examples", [3, pytest.param(10, marks=pytest.mark.full)])
@pytest.mark.main
def test_no_schedule_changes_an_answer(name, folders, tmp_path, examples):
    check(SMALL[name], Scale(), folders, tmp_path, examples)


@pytest.mark.slow
@pytest.mark.parametrize("name", LARGE)
@pytest.mark.parametrize("examples", [3, pytest.param(10, marks=pytest.mark.full)])
def test_nor_that_of_a_wide_model_on_long_prompts(name, folders, tmp_path, examples):
    check(LARGE[name], WIDE_AND_LONG, folders, tmp_path, examples)


FOR_EVERY_FAMILY = ("chunks", "hits", "displacements", "swaps", "draft_model")
# `make test` gives each family one of those scenarios, by turns.
FAMILY_CASES = [
    pytest.param(family, name, marks=pytest.mark.slow if nth == place % 5 else pytest.mark.full)
    for place, family in enumerate(CONFIGS)
    for nth, name in enumerate(FOR_EVERY_FAMILY)
]


@pytest.mark.parametrize(("family", "name"), FAMILY_CASES)
def test_nor_that_of_any_family(family, name, folders, tmp_path):
    check(SMALL[name], replace(Scale(), families=(family,)), folders, tmp_path, examples=2)


@pytest.mark.slow
@pytest.mark.parametrize("name", image_scenarios("idefics3"))
@pytest.mark.parametrize("family", VISION)
def test_nor_that_to_a_prompt_with_images(family, name, folders, tmp_path):
    check(image_scenarios(family)[name], SEEING, folders, tmp_path, examples=5)


@pytest.mark.slow
@pytest.mark.parametrize("name", adapter_scenarios())
def test_nor_that_of_an_adapter(name, folders, tmp_path):
    check(adapter_scenarios()[name], ADAPTED, folders, tmp_path, examples=6)


@pytest.mark.slow
@pytest.mark.parametrize("name", mixed_scenarios())
def test_nor_any_mixture_of_features(name, folders, tmp_path):
    check(mixed_scenarios()[name], MIXED, folders, tmp_path, examples=6)


@pytest.mark.parametrize("name", head_scenarios())
@pytest.mark.parametrize("examples", [2, pytest.param(8, marks=pytest.mark.full)])
def test_nor_a_draft_head(name, folders, tmp_path, examples):
    scale = replace(Scale(), adapters=MIXED.adapters, interludes=MIXED.interludes)
    check(head_scenarios()[name], scale, folders, tmp_path, examples)


@pytest.mark.parametrize("home", EVERYTHING.homes)
@pytest.mark.parametrize("examples", [1, pytest.param(10, marks=pytest.mark.full)])
def test_nor_everything_together(home, folders, tmp_path, examples):
    check(everything_scenario(), replace(EVERYTHING, homes=(home,)), folders, tmp_path, examples)
