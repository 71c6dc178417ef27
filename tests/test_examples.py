"""The scripts in `examples/`. Each asserts its own part of the promise."""

import json
import re
import runpy
from pathlib import Path

from samebits import LLM

EXAMPLES = Path(__file__).parent.parent / "examples"


def printed_by(name, capsys, *arguments):
    runpy.run_path(EXAMPLES / name)["main"](*arguments)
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
