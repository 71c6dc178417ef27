"""The scripts in `examples/`. Each asserts its own part of the promise."""

import json
import re
import runpy
from pathlib import Path

import pytest

from samebits import LLM

EXAMPLES = Path(__file__).parent.parent / "examples"


def printed_by(name, capsys, *arguments):
    runpy.run_path(str(EXAMPLES / name))["main"](*arguments)
    return capsys.readouterr().out


def test_an_evaluation(capsys):
    assert printed_by("evaluate.py", capsys).startswith("2 of 3 right")  # it lives on Mars


def test_an_rl_step(tiny, capsys):
    printed = printed_by("rl_step.py", capsys, tiny)
    before, after = re.search(r"weights went from (\S+) to (\S+)", printed).groups()
    assert before == LLM(tiny, logprobs_mode="processed_logprobs").fingerprint != after
    loss_before, loss_after = re.search(r"loss from (\S+) to (\S+)", printed).groups()
    assert float(loss_after) < float(loss_before)


def test_an_agent(capsys):
    _, call, result, answer = map(json.loads, printed_by("agent.py", capsys).splitlines())
    assert call["tool_calls"][0]["id"] == result["tool_call_id"] and answer["content"]


@pytest.mark.full
def test_asynchronous_training(tiny, tmp_path, capfd):
    """Timing decides which groups are trained on, so the run is long enough for any choice."""
    printed = printed_by("async_rl.py", capfd, tmp_path, tiny, 80, 200, 3e-3)
    before, after, mixed = re.search(r"from (\S+) to (\S+); (\d+) rollouts", printed).groups()
    assert float(after) > 1.5 * float(before) and int(mixed) > 0
    tokens = 200 * len((tmp_path / "rollouts.jsonl").read_text().splitlines())
    assert f"of {tokens} tokens. Not confirmed: 0. Of other weights or options: 0." in printed
