"""A grammar's cost falls on its own request."""

import pickle
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from support.driving import answer, drain, greedy, ids, run
from support.hostile import FORMS
from support.serving import is_running, wait_for

from samebits import LLM, SamplingParams, StructuredOutputsParams
from samebits.execution.grammars import compiler
from samebits.execution.grammars.cursor import GrammarState
from samebits.execution.grammars.sandbox import Cancelled, Sandbox, TooCostly, Trial


def constrained(**form):
    return SamplingParams(seed=0, structured_outputs=StructuredOutputsParams(**form))


class Runs:
    """Unpickled, it runs a statement, as a stand-in for what a grammar does to native code."""

    def __init__(self, statement):
        self.statement = statement

    def __reduce__(self):
        return exec, (self.statement,)


def trial(statement, cpu_seconds=60):
    pickled = pickle.dumps(Runs(statement))
    return Trial(constraint=pickled, vocab=300, special_tokens=[], cpu_seconds=cpu_seconds)


@pytest.fixture(scope="module")
def sandbox():
    return Sandbox()


@pytest.mark.parametrize(
    ("statement", "cpu_seconds"),
    [("import ctypes; ctypes.string_at(0)", 60), ("bytearray(1 << 30)", 60), ("while 1: 0", 0.1)],
    ids=["crash", "memory", "time"],
)
def test_a_trial_that_goes_too_far_ends_alone(sandbox, statement, cpu_seconds):
    with pytest.raises(TooCostly):
        sandbox.run(trial(f"{statement}\nraise ValueError", cpu_seconds), threading.Event())
    with pytest.raises(ValueError, match="still here"):
        sandbox.run(trial("raise ValueError('still here')"), threading.Event())


def test_cancelling_ends_the_trials_process(sandbox, tmp_path):
    note, cancelled = tmp_path / "pid", threading.Event()
    endless = trial(f"import os; os.symlink(str(os.getpid()), {str(note)!r})\nwhile 1: 0", 3600)
    with ThreadPoolExecutor(1) as pool:
        outcome = pool.submit(sandbox.run, endless, cancelled)
        wait_for(note.is_symlink)
        assert is_running(note.readlink())
        cancelled.set()
        assert isinstance(outcome.exception(), Cancelled)
    wait_for(lambda: not is_running(note.readlink()))


@pytest.mark.slow
@pytest.mark.parametrize("name", FORMS)
def test_a_hostile_constraint_is_refused_and_the_next_one_works(llm, name):
    with pytest.raises(ValueError, match=r"limit|too deeply|cannot be enforced"):
        run(llm, "hi", constrained(**FORMS[name]))
    assert run(llm, "hi", constrained(choice=["yes"])).outputs[0].text == "yes"


def test_a_constraint_is_tried_once_for_all_prompts_and_choices(llm, monkeypatch):
    trials, run_trial = [], compiler.SANDBOX.run
    monkeypatch.setattr(compiler.SANDBOX, "run", lambda *x: trials.append(x) or run_trial(*x))
    params = constrained(regex="[ab]{3}")
    params.n = 4
    llm.generate(["a", "b", "c"], params, use_tqdm=False)
    llm.generate("d", params, use_tqdm=False)
    assert len(trials) == 1


def test_a_late_mask_holds_only_its_own_sequence(llm, tiny, monkeypatch):
    slow, released, advance = constrained(regex="[ab]{9}"), threading.Event(), GrammarState._advance
    expected = answer(run(LLM(tiny), "hi", slow))
    monkeypatch.setattr(GrammarState, "_advance", lambda *x: released.wait(60) and advance(*x))
    llm.engine.add_request("slow", "hi", slow)
    llm.engine.add_request("other", ids([5]), greedy(20))
    while not any(output.finished for output in llm.engine.step()):
        pass
    assert list(llm.engine.last_step.grants) == ["other"] and llm.engine.stats().running == 1
    released.set()
    assert answer(drain(llm.engine)[0]["slow"]) == expected
