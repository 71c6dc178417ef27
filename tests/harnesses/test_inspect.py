"""The provider for Inspect, which finds it by its entry point."""

import pytest
from support.agents import user, write_agent
from support.driving import greedy

from samebits import LLM

pytestmark = pytest.mark.full


@pytest.fixture
def evaluate(tmp_path, monkeypatch):
    from inspect_ai import Task, eval
    from inspect_ai.dataset import Sample
    from inspect_ai.model import get_model

    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path))
    models = {}

    def evaluate(folder, prompts, task=None, **options):
        if folder not in models:
            models[folder] = get_model(f"samebits/{folder}", memoize=False, max_model_len=500)
        samples = [Sample(input=prompt, id=prompt[:9]) for prompt in prompts]
        quiet = {"display": "none", "log_dir": str(tmp_path)}
        [log] = eval(Task(samples, **task or {}), models[folder], **quiet, **options)
        assert log.status == "success", log.error
        return {(sample.id, sample.epoch): sample for sample in log.samples}

    yield evaluate
    for model in models.values():
        model.api.close()


def test_answers_are_the_librarys_and_epochs_have_their_own_samples(evaluate, tiny):
    llm = LLM(tiny, max_model_len=500)
    [expected] = llm.chat(user("Hi"), greedy(5))[0].outputs
    found = evaluate(tiny, ["Hi", "x" * 700], temperature=0, max_tokens=5, logprobs=True)
    output = found["Hi", 1].output
    assert output.completion == expected.text and output.metadata["fingerprint"] == llm.fingerprint
    assert sum(x.logprob for x in output.choices[0].logprobs.content) == expected.cumulative_logprob
    assert found["x" * 9, 1].output.stop_reason == "model_length"

    def texts(prompts, **options):
        found = evaluate(tiny, prompts, epochs=3, seed=1, max_tokens=8, temperature=2, **options)
        return [found["Hi", epoch].output.completion for epoch in (1, 2, 3)]

    first = texts(["Hi"])
    assert len(set(first)) == 3 and texts(["Other", "Hi"], max_connections=1) == first


def test_a_tool_loop_with_reasoning(evaluate, tmp_path):
    from inspect_ai.solver import generate, use_tools
    from inspect_ai.tool import ToolDef

    async def look(city: str):
        cities.append(city)
        return "cold"

    cities, tool = [], ToolDef(look, description="Looks.", parameters={"city": "A city."})
    task = {"solver": [use_tools(tool), generate()]}
    [sample] = evaluate(write_agent(tmp_path / "agent"), ["@call"], task).values()
    assert cities == ["Oslo"] and sample.output.completion == "It is cold."
    *_, last = (event for event in sample.events if event.event == "model")
    sent = last.call.request["messages"][1]
    assert (sent["content"], sent["reasoning"]) == ("On it.", "Hmm")
