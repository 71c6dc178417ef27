"""A grammar's cost falls on its own request."""

import gc
import pickle
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
from support.driving import answer, drain, greedy, ids, run
from support.hostile import FORMS, HIDDEN, PREFIX
from support.serving import is_running, wait_for

from samebits import LLM, SamplingParams, StructuredOutputsParams
from samebits.grammars import compiler
from samebits.grammars.cursor import GrammarState
from samebits.grammars.matchers import Compile
from samebits.grammars.sandbox import Cancelled, GrammarProcess, TooCostly


def constrained(**form):
    structure = StructuredOutputsParams(**form)
    return SamplingParams(seed=0, max_tokens=400, logprobs=0, structured_outputs=structure)


class Runs:
    """Unpickled, it runs a statement, as a stand-in for what a grammar does to native code."""

    def __init__(self, statement):
        self.statement = statement

    def __reduce__(self):
        return exec, (self.statement,)


def compile_in(llm, statement, cpu_seconds=60, cancelled=None):
    order = Compile(pickle.dumps(Runs(statement)), frozenset(), cpu_seconds)
    llm.engine.parts.grammars.compiler.start_process(order, cancelled or threading.Event())


def live_processes():
    gc.collect()
    return sum(type(x) is GrammarProcess and x.alive for x in gc.get_objects())


@pytest.mark.parametrize(
    ("statement", "cpu_seconds"),
    [("import ctypes; ctypes.string_at(0)", 60), ("bytearray(1 << 30)", 60), ("while 1: 0", 0.1)],
    ids=["crash", "memory", "time"],
)
def test_a_process_that_goes_too_far_ends_alone(llm, statement, cpu_seconds):
    with pytest.raises(TooCostly):
        compile_in(llm, f"{statement}\nraise ValueError", cpu_seconds)
    with pytest.raises(ValueError, match="still here"):
        compile_in(llm, "raise ValueError('still here')")


def test_cancelling_a_compile_ends_its_process(llm, tmp_path):
    note, cancelled = tmp_path / "pid", threading.Event()
    endless = f"import os; os.symlink(str(os.getpid()), {str(note)!r})\nwhile 1: 0"
    with ThreadPoolExecutor(1) as pool:
        outcome = pool.submit(compile_in, llm, endless, 3600, cancelled)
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


@pytest.mark.slow
def test_a_blow_up_within_an_answer_ends_only_that_choice(llm):
    """The other output shares the grammar, and so the process that dies."""
    shared, [b, c] = {"regex": "c[cd]{380}|" + HIDDEN["regex"]}, llm.get_tokenizer().encode("bc")
    steered = [replace(constrained(**shared), logit_bias={first: 9}) for first in (b, c)]
    failed, other = llm.generate(["hi", "hi"], steered, use_tqdm=False)
    [choice] = failed.outputs
    assert choice.finish_reason == "error" and "limits" in choice.stop_reason
    assert PREFIX - 5 < len(choice.text) <= PREFIX
    expected = run(llm, "hi", replace(constrained(regex="c[cd]{380}"), logit_bias={c: 9}))
    assert answer(other) == answer(expected)


def test_a_constraint_is_compiled_once_for_all_prompts_and_choices(llm, monkeypatch):
    started = []
    monkeypatch.setattr(
        compiler, "GrammarProcess", lambda *x: started.append(x) or GrammarProcess(*x)
    )
    params = replace(constrained(regex="[ab]{3}"), n=4)
    llm.generate(["a", "b", "c"], params, use_tqdm=False)
    llm.generate("d", params, use_tqdm=False)
    assert len(started) == 1


def test_only_running_and_recent_grammars_have_a_process(tiny):
    llm, before = LLM(tiny, max_num_seqs=4), live_processes()
    for i in range(50):
        llm.engine.add_request(str(i), "hi", constrained(choice=[f"number {i}"]))
    assert live_processes() - before == compiler.IDLE_PROCESSES
    texts = {name: x.outputs[0].text for name, x in drain(llm.engine)[0].items()}
    assert texts == {str(i): f"number {i}" for i in range(50)}
    llm.close()
    assert live_processes() == before


def test_a_slow_grammar_does_not_follow_drafts_and_answers_alike(llm, tiny, monkeypatch):
    params = replace(constrained(regex="(abc){20}"), temperature=0)
    ngram = {"method": "ngram", "num_speculative_tokens": 4, "adaptive": False}
    for slow_seconds, most in ((9, 4), (0, 1)):
        monkeypatch.setattr(compiler, "SLOW_SECONDS", slow_seconds)
        engine = LLM(tiny, speculative_config=ngram).engine
        engine.add_request("a", "hi", params)
        outputs, steps = drain(engine)
        assert max(x.drafted for x in steps) == 4 and max(x.accepted for x in steps) == most
        assert answer(outputs["a"]) == answer(run(llm, "hi", params))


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
