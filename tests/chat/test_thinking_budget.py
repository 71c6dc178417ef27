"""The thinking budget, against a reader that knows only the finished tokens."""

import pytest
from support.agents import user
from support.checkpoints import write_model, write_parrot
from support.driving import answer, drain, ids, random_tokens, run

from samebits import LLM, SamplingParams, StructuredOutputsParams

THINK, THINK_END = 3, 4
PROMPT = [*random_tokens(9), THINK]


def sampled(budget, seed=0, **options):
    """Parameters under which the model never ends its reasoning by itself."""
    options = {"logit_bias": {THINK_END: -100, THINK: -100}, "ignore_eos": True} | options
    return SamplingParams(
        max_tokens=24, seed=seed, logprobs=1, thinking_token_budget=budget, **options
    )


def tokens_of(output):
    return list(output.outputs[0].token_ids)


@pytest.mark.parametrize("budget", [0, 1, 7])
def test_the_end_tag_comes_once_the_budget_is_spent_and_the_model_goes_on_from_it(llm, budget):
    free = tokens_of(run(llm, PROMPT, sampled(None, temperature=0)))
    bounded = tokens_of(run(llm, PROMPT, sampled(budget, temperature=0)))
    closed = [*free[:budget], THINK_END]
    rest = tokens_of(run(llm, PROMPT + closed, sampled(None, temperature=0)))
    assert THINK_END not in free and bounded == (closed + rest)[:24]


def test_reasoning_in_the_prompt_counts_and_closed_reasoning_does_not(llm):
    assert tokens_of(run(llm, [*PROMPT, 70, 71], sampled(5))).index(THINK_END) == 3
    closed = [*PROMPT, 70, THINK_END]
    assert answer(run(llm, closed, sampled(0))) == answer(run(llm, closed, sampled(None)))


SCHEDULES = {
    "drafts": {"speculative_config": {"method": "draft_model", "num_speculative_tokens": 4}},
    "recomputing": {"num_blocks": 12, "max_model_len": 40, "swap_space": 0},
    "swapping": {"num_blocks": 12, "max_model_len": 40, "swap_space": 1},
}


@pytest.mark.parametrize("name", SCHEDULES)
def test_no_schedule_moves_the_end_tag(llm, tiny, name):
    params = [sampled(budget, budget) for budget in range(3, 11)]
    expected = [answer(run(llm, PROMPT, x)) for x in params]
    options = SCHEDULES[name]
    if name == "drafts":  # the model drafts for itself, so only the budget can reject a draft
        options = {"speculative_config": options["speculative_config"] | {"model": str(tiny)}}
    with LLM(tiny, block_size=4, **options) as other:
        for number, x in enumerate(params):
            other.engine.add_request(str(number), ids(PROMPT), x)
        outputs, steps = drain(other.engine)
    assert [answer(outputs[str(number)]) for number in range(8)] == expected
    assert any(step.accepted if name == "drafts" else step.preempted for step in steps)


@pytest.fixture(scope="module")
def brooder(tmp_path_factory):
    """A model that reasons for ever, and answers only if it is stopped."""
    scripts = [["@go", THINK, "Hm", "m", "Hm"], [THINK_END, '"Yes"']]
    folder = write_parrot(tmp_path_factory.mktemp("brooder"), scripts)
    (folder / "chat_template.jinja").write_text("{{ messages[-1].content }}{# <think> #}")
    return folder


@pytest.mark.parametrize("form", [None, StructuredOutputsParams(json={"enum": ["Yes", "No"]})])
def test_a_reply_that_opens_its_own_reasoning_is_stopped(brooder, form):
    params = SamplingParams(temperature=0, thinking_token_budget=3, structured_outputs=form)
    with LLM(brooder) as llm:
        [choice] = llm.chat(user("@go"), params, tool_choice="none")[0].outputs
    assert (choice.message["reasoning"], choice.message["content"]) == ("HmmHm", '"Yes"')


def test_a_tag_of_several_tokens_is_forced_whole(tmp_path):
    (write_model(tmp_path) / "chat_template.jinja").write_text("[THINK]{# [/THINK] #}")
    params = SamplingParams(max_tokens=20, thinking_token_budget=2, allowed_token_ids=[70])
    with LLM(tmp_path) as llm:
        [choice] = llm.chat(user("a"), params)[0].outputs
        letter = llm.get_tokenizer().decode([70])
    assert choice.text == f"{letter * 2}[/THINK]{letter * 10}"
