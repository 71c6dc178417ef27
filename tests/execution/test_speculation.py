"""The drafters, through the engine."""

import re
import shutil

import numpy as np
import pytest
from safetensors.numpy import load_file
from support.checkpoints import write_model, write_parrot
from support.driving import (
    answer,
    assert_follows,
    assert_nothing_leaked,
    draft_runner_of,
    drain,
    greedy,
    ids,
    random_tokens,
    run,
)
from support.schedules.driver import lone_engine
from support.serving import HI, Server
from support.speculation import drafting, speculate, twin
from support.training import write_adapter
from tokenizers import Tokenizer

from samebits import LLM, SamplingParams, StructuredOutputsParams

PROMPT = random_tokens(40)


@pytest.mark.parametrize("mode", ["recompute", "swap"])
def test_a_draft_model_catches_up_after_hits_and_preemption(tiny, mode):
    llm = twin(tiny, block_size=4, num_blocks=24, preemption_mode=mode)
    run(llm, PROMPT, greedy(1))  # cached for the target, and never seen by the drafter
    for seed in range(3):
        params = greedy(30, temperature=1, seed=seed, repetition_penalty=1.3)
        llm.engine.add_request(str(seed), ids(PROMPT + random_tokens(3, seed)), params)
    outputs, steps = drain(llm.engine)
    assert all(x.num_cached_tokens == 40 for x in outputs.values())
    assert any(step.preempted for step in steps)
    assert sum(x.accepted for x in steps) == sum(x.drafted for x in steps) > 40
    assert_nothing_leaked(llm)


def test_a_draft_model_works_only_when_about_to_draft_and_only_once(tiny):
    llm, rows = twin(tiny, block_size=4, max_num_batched_tokens=16), []
    runner = draft_runner_of(llm)
    original = runner.run
    runner.run = lambda flights: rows.append(len(flights[0].tokens)) or original(flights)
    run(llm, PROMPT, greedy(1))
    assert not rows
    run(llm, PROMPT, greedy(3))
    assert sum(rows) == 41
    run(llm, PROMPT, greedy(3))
    assert sum(rows) == 41 + 5  # the block that the target computed again, and one new token


@pytest.mark.parametrize(("family", "loops"), [("nanbeige", 2), ("ouro", 4), ("huginn", 6)])
def test_self_drafting_runs_each_loop_of_a_position_once(folders, family, loops):
    llm, rows = LLM(folders[family], speculative_config=drafting("self", 2)), []
    for runner in (
        llm.engine.parts.executor.runner,
        draft_runner_of(llm),
    ):
        runner._core = lambda batch, *x, core=runner._core, **y: (
            rows.append(batch.rows) or core(batch, *x, **y)
        )
    params = greedy(40, temperature=2, seed=0)
    output, drafted, accepted = speculate(llm, PROMPT, params)
    assert answer(output) == answer(run(LLM(folders[family]), PROMPT, params))
    assert 0 < accepted < drafted
    assert sum(rows) == loops * (len(PROMPT) + 39 + drafted - accepted)


@pytest.mark.parametrize("ending", [{"stop": ["D"]}, {"max_tokens": 5}, {"stop_token_ids": [70]}])
def test_tokens_after_an_ending_are_dropped(tmp_path, ending):
    folder = write_parrot(tmp_path, [["@go", "AA", "BB", "CD", 70, "EE", "FF", "GG", "HH"]])
    params = SamplingParams(temperature=0, logprobs=1, **ending)
    output, _, accepted = speculate(twin(folder, 6), "@go", params)
    assert accepted >= 2 and len(output.outputs[0].token_ids) <= 5
    assert answer(output) == answer(run(LLM(folder), "@go", params))


def test_a_grammar_survives_drafts_that_break_it(tiny):
    form = StructuredOutputsParams(regex="(ab){3}c(ab){4}d[a-c]{9}")
    params, prompt = greedy(40, structured_outputs=form), "abababababab"
    llm = LLM(tiny, speculative_config=drafting("ngram"))
    output, drafted, accepted = speculate(llm, prompt, params)
    assert 0 < accepted < drafted and output.outputs[0].finish_reason == "stop"
    assert answer(output) == answer(run(LLM(tiny), prompt, params))


def test_ngram_copies_the_longest_match(tmp_path):
    folder = write_parrot(tmp_path, [[10, 11, 12, 13, 14, 15, 16, 17]])
    prompt = [10, 11, 12, 13, 14, 15, 16, 9, 11, 12, 50, 51, 10, 11]
    llm = LLM(folder, speculative_config=drafting("ngram"))
    output, drafted, accepted = speculate(llm, prompt, greedy(6))
    assert output.outputs[0].token_ids == [12, 13, 14, 15, 16, 17] and drafted == accepted == 4


def test_sampling_follows_the_model_whatever_is_drafted(tiny, tmp_path):
    """The second token's distribution, mixed over the first, from logprobs without speculation."""
    allowed, plain = [60, 61, 62, 63], LLM(tiny)

    def chances(prompt):
        scores = run(plain, prompt, greedy(1, logprobs=301)).outputs[0].logprobs[0]
        weights = np.exp([scores[token].logprob / 2 for token in allowed])
        return weights / weights.sum()

    expected = chances(PROMPT)[:, None] * [chances([*PROMPT, token]) for token in allowed]
    other = drafting("draft_model", model=write_model(tmp_path, seed=1))
    engine = LLM(tiny, speculative_config=other).engine
    for seed in range(16):
        params = SamplingParams(
            n=128, seed=seed, temperature=2, max_tokens=3, allowed_token_ids=allowed
        )
        engine.add_request(str(seed), ids(PROMPT), params)
    outputs, steps = drain(engine)
    assert 200 < sum(x.accepted for x in steps) < sum(x.drafted for x in steps) - 200
    pairs = [x.token_ids for output in outputs.values() for x in output.outputs]
    assert_follows([4 * (x[0] - 60) + x[1] - 60 for x in pairs], expected.ravel())


@pytest.mark.parametrize(
    "changes", [{"vocab_size": 280}, {"vocab_size": 400}, {"max_position_embeddings": 48}]
)
def test_a_draft_model_may_be_padded_differently_or_see_less(tiny, tmp_path, changes):
    other = drafting("draft_model", model=write_model(tmp_path, **changes))
    params, prompt = greedy(20, repetition_penalty=1.2), [300, *PROMPT]
    output, drafted, _ = speculate(LLM(tiny, speculative_config=other), prompt, params)
    assert drafted and answer(output) == answer(run(LLM(tiny), prompt, params))


def test_another_tokenizer_is_refused(tiny, tmp_path):
    other = shutil.copytree(tiny, tmp_path / "other")
    tokenizer = Tokenizer.from_file(str(other / "tokenizer.json"))
    tokenizer.add_tokens(["extra"])
    tokenizer.save(str(other / "tokenizer.json"))
    with pytest.raises(ValueError, match="another tokenizer"):
        LLM(tiny, speculative_config=drafting("draft_model", model=other))


@pytest.mark.parametrize(
    ("family", "config", "options", "cause"),
    [
        ("llama", drafting("self"), {}, "looped model"),
        ("ouro", drafting("self", draft_loops=4), {}, "draft_loops"),
        ("ouro", drafting("ngram"), {"kv_layout": "shared"}, "shared"),
        ("llama", drafting("eagle"), {}, "method"),
        ("llama", drafting("ngram", 0), {}, "num_speculative_tokens"),
        ("llama", drafting("ngram", model="x"), {}, "belongs to"),
        ("llama", drafting("draft_model"), {}, "needs a model"),
        ("llama", drafting("ngram", adaptiv=True), {}, "did you mean adaptive"),
        ("llama", drafting("quantized"), {"quantization": "int4"}, "could gain nothing"),
        ("llama", "ngram", {}, "speculative_config must be a dict"),
    ],
)
def test_bad_settings_are_refused(folders, family, config, options, cause):
    with pytest.raises(ValueError, match=cause):
        LLM(folders[family], speculative_config=config, **options)


@pytest.mark.parametrize("family", ["llama", "gemma4", "qwen3_moe", "qwen3_5", "lfm2", "ouro"])
def test_a_quantised_copy_drafts_without_a_prefill(folders, family):
    llm, rows = LLM(folders[family], speculative_config=drafting("quantized")), []
    runner = draft_runner_of(llm)
    original = runner.run
    runner.run = lambda flights: rows.append(len(flights[0].tokens)) or original(flights)
    params = greedy(60, temperature=1, seed=0)
    output, drafted, accepted = speculate(llm, PROMPT, params)
    assert rows == [1] * drafted and drafted / 8 < accepted < drafted
    assert answer(output) == answer(run(lone_engine(folders[family]), PROMPT, params))


@pytest.mark.parametrize("change", ["an update", "an adapter", "a sleep"])
def test_the_quantised_copy_follows(change, folders, tiny, tmp_path):
    """It must draft just as that of a fresh engine, or nearly as well as without the adapter."""
    llm, params = (
        LLM(tiny, speculative_config=drafting("quantized", 1)),
        greedy(99, temperature=1, seed=0),
    )
    _, drafted, accepted = speculate(llm, PROMPT, params)
    if change == "an update":
        llm.update_weights(load_file(folders["stranger"] / "model.safetensors"))
        fresh = LLM(folders["stranger"], speculative_config=drafting("quantized", 1))
        assert speculate(llm, PROMPT, params)[1:] == speculate(fresh, PROMPT, params)[1:]
    elif change == "a sleep":
        llm.sleep(2)
        llm.wake_up()
        assert speculate(llm, PROMPT, params)[1:] == (drafted, accepted)
    else:
        llm.engine.add_request("r", ids(PROMPT), params, 0, write_adapter(tmp_path, tiny))
        assert sum(step.accepted for step in drain(llm.engine)[1]) > 0.7 * accepted


@pytest.mark.parametrize(
    ("options", "drafts"),
    [
        ({}, True),
        ({"speculative_config": {"num_speculative_tokens": 2}, "max_num_batched_tokens": 64}, True),
        ({"speculative_config": {"method": "none"}}, False),
        ({"max_num_batched_tokens": 64}, False),
    ],
)
def test_a_paced_engine_speculates_unless_told_not_to(tiny, options, drafts):
    params = greedy(30, allowed_token_ids=[70])
    output, _, accepted = speculate(LLM(tiny, **options), [70] * 20, params)
    assert bool(accepted) == drafts
    assert answer(output) == answer(run(lone_engine(tiny), [70] * 20, params))


def test_what_a_grammar_forces_is_drafted(tiny):
    text = "Quick zephyrs blow, vexing daft Jim"
    form = StructuredOutputsParams(regex=re.escape(text).replace("\\ ", " "))
    params = greedy(50, structured_outputs=form)
    output, drafted, accepted = speculate(
        LLM(tiny, speculative_config=drafting("ngram")), "?", params
    )
    assert output.outputs[0].text == text and drafted == accepted > len(text) // 2
    assert answer(output) == answer(run(lone_engine(tiny), "?", params))


def test_a_prediction_is_drafted_and_found_again_after_an_edit(tiny):
    letters = run(lone_engine(tiny), "abcdefghijklmnopqrstuvwxyz", greedy(1)).prompt_token_ids
    options = {"allowed_token_ids": list(letters), "max_tokens": 80, "seed": 0, "temperature": 9}
    with Server(
        tiny, "--speculative-config", '{"method": "prediction", "adaptive": false}'
    ) as server:

        def ask(**prediction):
            before = server.metric("spec_decode_num_accepted_tokens_total")
            text = server.chat(HI, **options, **prediction).choices[0].message.content
            return text, server.metric("spec_decode_num_accepted_tokens_total") - before

        text, unaided = ask()
        parts = [{"type": "text", "text": x} for x in (text[:30], "12345", text[35:])]
        exact, edited, wrong = (
            ask(prediction={"type": "content", "content": x}) for x in (text, parts, "1" * 10**6)
        )
    assert text == exact[0] == edited[0] == wrong[0]
    assert unaided == wrong[1] == 0 and 45 < edited[1] < exact[1]


@pytest.mark.parametrize("penalty", ["frequency_penalty", "presence_penalty", "repetition_penalty"])
def test_penalties_count_the_drafts_before_a_position(tiny, penalty):
    params = greedy(20, allowed_token_ids=range(60, 80), **{penalty: 2.0})
    output, _, accepted = speculate(twin(tiny), PROMPT, params)
    assert accepted > 8 and answer(output) == answer(run(lone_engine(tiny), PROMPT, params))


def test_the_shared_layout_refuses_speculation(folders):
    with pytest.raises(ValueError, match="speculation could gain nothing"):
        LLM(folders["ouro"], kv_layout="shared", speculative_config=drafting("ngram"))
