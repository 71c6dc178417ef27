"""The model for lm-evaluation-harness, against the harness's own `hf` model."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from support.checkpoints import REAL

pytestmark = pytest.mark.full
ROOT = Path(__file__).parents[2]
STORY = "The keeper counted the stairs, and then asked about the waves. " * 7


@pytest.fixture(scope="module")
def models():
    from lm_eval.api.registry import get_model

    import samebits.lm_eval  # noqa: F401

    given = f"pretrained={REAL},max_length=48"
    ours = get_model("samebits").create_from_arg_string(
        f"{given},kv_cache_dtype=float32", {"device": "cuda:0", "batch_size": 1}
    )
    yield ours, get_model("hf").create_from_arg_string(f"{given},dtype=float32,device=cpu")
    ours.llm.close()


def requests(kind, *arguments):
    from lm_eval.api.instance import Instance

    return [Instance(kind, {}, x, 0, ("task", doc, 1)) for doc, x in enumerate(arguments)]


def test_loglikelihoods(models):
    pairs = [("The capital of France is", " Paris"), ("The capital of France is ", "a dog")]
    asked = requests("loglikelihood", *pairs, ("", "Hello there"), (STORY, " The keeper"))
    ours, theirs = (model.loglikelihood(asked) for model in models)
    assert [x for x, _ in ours] == pytest.approx([x for x, _ in theirs], abs=2e-4)
    assert [x for _, x in ours] == [x for _, x in theirs] and {x for _, x in ours} == {True, False}
    assert models[0].loglikelihood(asked[1:2]) == ours[1:2]


def test_texts_longer_than_the_context(models):
    asked = requests("loglikelihood_rolling", (STORY,), ("Short.",))
    ours, theirs = (model.loglikelihood_rolling(asked) for model in models)
    assert ours == pytest.approx(theirs, abs=1e-3)


def test_greedy_answers_with_stops_and_a_template(models):
    chat = [{"role": "user", "content": "Name a colour."}]
    templated, expected = (model.apply_chat_template(chat) for model in models)
    prompts = ("1, 2, 3,", STORY, templated)
    asked = requests(
        "generate_until", *((x, {"until": [" 6"], "max_gen_toks": 9}) for x in prompts)
    )
    ours, theirs = (model.generate_until(asked) for model in models)
    assert ours == theirs and ours[0] == " 4, 5," and templated == expected


@pytest.mark.parametrize("seed", [{}, {"seed": 1}])
def test_repeats_differ_and_repeat(models, seed):
    given = {"do_sample": True, "temperature": 1.5, "max_gen_toks": 6} | seed
    first, second = requests("generate_until", ("Once", given), ("Once", given))
    answers = models[0].generate_until([first, first, second, second])
    assert len(set(answers)) == 4 and models[0].generate_until([second] * 2) == answers[2:]


def test_the_command_writes_the_fingerprint(models, tmp_path):
    command = [sys.executable, "-m", "samebits.lm_eval", "--model", "samebits", "--model_args"]
    command += [f"pretrained={REAL},kv_cache_dtype=float32", "--output_path", tmp_path]
    command += ["--tasks", "benchmarks/harness/facts.yaml"]
    offline = os.environ | {"HF_HUB_OFFLINE": "1", "HF_DATASETS_CACHE": str(tmp_path / "data")}
    subprocess.run(command, cwd=ROOT, env=offline, check=True)
    results = json.loads(next(tmp_path.glob("*/results_*.json")).read_text())
    assert results["config"]["samebits_fingerprint"] == models[0].llm.fingerprint
    assert results["results"]["facts"]["acc,none"] == 21 / 24
