"""/v1/completions and the small routes, on a looped model. `LLM` gives the expected answers."""

import json
from concurrent.futures import ThreadPoolExecutor
from dataclasses import fields

import openai
import pytest
from support.driving import chosen_logprobs, greedy, random_tokens, run
from support.serving import OURO, OURO_LENGTH, small_ouro_server

from samebits import LLM, SamplingParams


@pytest.fixture(scope="module")
def server():
    with small_ouro_server() as started:
        yield started


@pytest.fixture(scope="module")
def offline():
    with LLM(OURO, max_model_len=OURO_LENGTH, kv_cache_dtype="float32") as llm:
        yield llm


def test_a_looped_model_matches_its_authors_code(server):
    cases = json.loads((OURO / "expected.json").read_text())
    for case in (x for x in cases if x.get("loops", 4) == 4):
        [choice] = server.complete(
            case["prompt_token_ids"],
            max_tokens=len(case["greedy_token_ids"]),
            exit_threshold=case.get("exit_threshold"),
            min_loops=case.get("min_loops"),
            logprobs=0,
            ignore_eos=True,
            return_token_ids=True,
        ).choices
        assert choice.token_ids == case["greedy_token_ids"]
        assert choice.exit_loops == case.get("exit_loops", [4] * len(choice.token_ids))
        assert choice.logprobs.token_logprobs == pytest.approx(case["greedy_logprobs"], abs=1e-3)


def test_listed_tokens_take_the_place_of_the_likeliest(server, offline):
    given = {"logprob_token_ids": [9, 4], "return_tokens_as_token_ids": True, "max_tokens": 1}
    [choice] = server.complete([5, 6], logprobs=1, **given).choices
    [made] = run(offline, [5, 6], greedy(1, logprobs=-1)).outputs
    expected = {f"token_id:{x}": made.logprobs[0][x].logprob for x in (9, 4, *made.token_ids)}
    assert choice.logprobs.top_logprobs == [expected]
    chat = {"messages": [{"role": "user", "content": "a"}], "logprobs": True, "temperature": 0}
    [position] = server.json("/v1/chat/completions", chat | given)["choices"][0]["logprobs"][
        "content"
    ]
    listed = {entry["token"] for entry in position["top_logprobs"]}
    assert listed == {"token_id:9", "token_id:4", position["token"]}


def test_every_sampling_field_is_honoured(server, offline):
    given = {
        "n": 2,
        "max_tokens": 20,
        "min_tokens": 2,
        "temperature": 1.4,
        "top_k": 40,
        "top_p": 0.95,
        "min_p": 0.01,
        "seed": 7,
        "noise_key": 8,
        "noise_offset": 1,
        "presence_penalty": 0.3,
        "frequency_penalty": 0.2,
        "repetition_penalty": 1.2,
        "logit_bias": {70: 2.0},
        "allowed_token_ids": list(range(100)),
        "bad_words": ["A", "bc"],
        "truncate_prompt_tokens": 4,
        "stop": ["ab"],
        "stop_token_ids": [9],
        "include_stop_str_in_output": True,
        "ignore_eos": True,
        "skip_special_tokens": False,
        "logprobs": 1,
        "logprob_token_ids": [3],
        "prompt_logprobs": 1,
        "structured_outputs": None,
        "thinking_token_budget": 5,
        "min_loops": 2,
        "max_loops": 3,
        "exit_threshold": 0.5,
    }
    assert given.keys() == {field.name for field in fields(SamplingParams)} - {"output_kind"}
    response = server.complete("hello", return_token_ids=True, priority=0, **given)
    expected = run(offline, "hello", SamplingParams(**given))
    assert response.system_fingerprint == offline.fingerprint
    for choice, output in zip(response.choices, expected.outputs, strict=True):
        assert (choice.text, choice.token_ids, choice.seed) == (output.text, output.token_ids, 7)
        assert choice.logprobs.token_logprobs == chosen_logprobs(output.logprobs, output.token_ids)
        assert len(choice.prompt_logprobs) == len(expected.prompt_token_ids)


def test_a_stream_joins_to_the_whole_answer(server):
    """Random bytes split characters all the time."""
    body = {"max_tokens": 60, "temperature": 1, "seed": 3, "n": 2, "logprobs": 1}
    whole = server.complete(["a", "b"], ignore_eos=True, **body).choices
    chunks = [x.choices[0] for x in server.complete(["a", "b"], True, ignore_eos=True, **body)]
    assert [choice.index for choice in whole] == [0, 1, 2, 3]
    for choice in whole:
        own = [x for x in chunks if x.index == choice.index]
        assert "".join(x.text for x in own) == choice.text
        for name in ("tokens", "token_logprobs", "text_offset"):
            joined = [item for x in own for item in getattr(x.logprobs, name)]
            assert joined == getattr(choice.logprobs, name)
        assert [x.finish_reason for x in own] == [None] * (len(own) - 1) + ["length"]


@pytest.mark.parametrize("asked", [True, False])
def test_usage_is_streamed_only_when_asked_for(server, asked):
    body = {"prompt": [5, 6], "max_tokens": 3, "ignore_eos": True, "stream": True}
    text = server.fetch("/v1/completions", body | {"stream_options": {"include_usage": asked}})[2]
    *events, done, rest = text.split("\n\n")
    assert (done, rest) == ("data: [DONE]", "")
    chunks = [json.loads(event.removeprefix("data: ")) for event in events]
    if asked:
        last = chunks.pop()
        assert last["choices"] == [] and last["usage"]["total_tokens"] == 5
    assert all(chunk["choices"] and not chunk.get("usage") for chunk in chunks)


def test_choices_differ_and_repeat_with_their_seed(server):
    body = {"n": 4, "temperature": 1, "max_tokens": 8, "ignore_eos": True}
    first = server.complete([5, 6, 7], **body)
    texts, [seed] = [x.text for x in first.choices], {x.seed for x in first.choices}
    assert len(set(texts)) == 4
    assert (first.usage.prompt_tokens, first.usage.completion_tokens) == (3, 32)
    assert [x.text for x in server.complete([5, 6, 7], seed=seed, **body).choices] == texts
    assert [x.text for x in server.complete([5, 6, 7], **body).choices] != texts


@pytest.mark.parametrize("max_tokens", [0, 1])
def test_echo_scores_the_prompt_every_time(server, offline, max_tokens):
    prompt = random_tokens(30, seed=1)
    scored = run(offline, prompt, greedy(1, prompt_logprobs=1))
    expected = [None, *chosen_logprobs(scored.prompt_logprobs, prompt)]
    for _ in range(2):
        response = server.complete(prompt, echo=True, logprobs=1, max_tokens=max_tokens, top_k=1)
        logprobs = response.choices[0].logprobs
        assert logprobs.token_logprobs[:30] == expected
        assert len(logprobs.tokens) == len(logprobs.top_logprobs) == 30 + max_tokens
        assert response.usage.completion_tokens == max_tokens
        # Many bytes decode to the same text; none of them may hide the best.
        for top, entries in zip(
            logprobs.top_logprobs[1:30], scored.prompt_logprobs[1:], strict=True
        ):
            assert max(top.values()) == max(x.logprob for x in entries.values())


def test_an_end_token_still_gets_its_entry(server):
    [choice] = server.complete([5, 6], echo=True, logprobs=1, logit_bias={2: 100}).choices
    assert (choice.finish_reason, len(choice.logprobs.token_logprobs)) == ("stop", 3)


@pytest.mark.parametrize(
    ("prompt", "tokens"),
    [([5, 6], [[5, 6]]), ([[5, 6], [7]], [[5, 6], [7]]), (["a", "b"], [[69], [70]])],
)
def test_prompt_shapes(server, prompt, tokens):
    choices = server.complete(prompt, max_tokens=1, return_token_ids=True).choices
    assert [choice.prompt_token_ids for choice in choices] == tokens


def test_load_changes_no_bit(server, offline):
    prompts = [random_tokens(40, seed) for seed in range(4)] * 2
    before = server.metric("num_preemptions_total")
    with ThreadPoolExecutor(8) as pool:
        body = {"max_tokens": 80, "logprobs": 0, "ignore_eos": True}
        answers = list(pool.map(lambda x: server.complete([x, x[:9]], **body), prompts))
    assert server.metric("num_preemptions_total") > before
    for prompt, response in zip(prompts, answers, strict=True):
        [alone] = run(offline, prompt, greedy(80)).outputs
        found = response.choices[0].logprobs.token_logprobs
        assert found == chosen_logprobs(alone.logprobs, alone.token_ids)


def test_a_warm_cache_changes_no_bit(server):
    body = {
        "max_tokens": 20,
        "logprobs": 2,
        "seed": 0,
        "ignore_eos": True,
        "return_token_ids": True,
    }
    prompt = random_tokens(10, seed=9)
    turn = prompt + server.complete(prompt, **body).choices[0].token_ids
    warm, cold = (server.complete(turn, cache_salt=salt, **body) for salt in (None, "other"))
    assert [x.usage.prompt_tokens_details.cached_tokens for x in (warm, cold)] == [28, 0]
    assert warm.choices == cold.choices


def test_a_prompt_that_is_too_long_is_refused_before_the_stream(server):
    with pytest.raises(openai.BadRequestError, match=r"maximum context length is 128.* has 200"):
        server.complete([5] * 200, stream=True)
    [choice] = server.complete([5] * 120, max_tokens=1000, ignore_eos=True).choices
    assert choice.finish_reason == "length"


BAD_COMPLETIONS = [
    ({"prompt": ""}, "empty"),
    ({"prompt": []}, "empty"),
    ({"prompt": [[5], [9999]]}, "token id"),
    ({"prompt": [5, "a"]}, "token id"),
    ({"prompt": 3}, "prompt"),
    ({"prompt": "\ud800"}, "surrogate"),
    ({"prompt": ["a"] * 1025}, "number of prompts"),
    ({"prompt": ["a"] * 64, "n": 128}, "prompts times n"),
    ({"n": 129}, "n: Input should"),
    ({"temperature": float("nan")}, "temperature"),
    ({"temperature": "hot"}, "temperature"),
    ({"max_tokens": -1}, "max_tokens"),
    ({"logprobs": 21}, "logprobs"),
    ({"logit_bias": {"x": 1}}, "logit_bias"),
    ({"stop": ["a"] * 65}, "stop strings"),
    ({"stop": "a" * 1025}, "stop string"),
    ({"stream": "yes"}, "stream"),
    ({"best_of": 3}, "best_of"),
    ({"logprob_token_ids": [10**6]}, "logprob_token_ids"),
    ({"thinking_token_budget": -2}, "thinking_token_budget"),
    ({"truncation_side": "right"}, "truncation_side is not supported"),
    ({"max_tokens": 4.5}, "max_tokens: Input should be a valid integer"),
    ({"max_tokens": True}, "max_tokens: Input should be a valid integer"),
    ({"seed": 2.0**60}, "seed: Input should be a valid integer"),
    ({"guided_regex": "a", "grammar": 'root ::= "a"'}, "guided_regex or grammar, not both"),
    ({"structured_outputs": {"regex": "("}}, "cannot be enforced"),
    ({"structured_outputs": {"json": {"title": "x" * 2**21}}}, "limit of 2097152"),
    ({"deep": json.loads("[" * 70 + "]" * 70)}, "nested deeper"),
    (b"{", "not valid JSON"),
    (b"[]", "JSON object"),
    (b"\xff\xfe\xfd", "body"),
]


@pytest.mark.parametrize(("body", "cause"), BAD_COMPLETIONS, ids=[x for _, x in BAD_COMPLETIONS])
def test_bad_input_is_a_400_that_names_the_cause(server, body, cause):
    if isinstance(body, dict):
        body = {"prompt": "a", "stream": True} | body
    status, _, text = server.fetch("/v1/completions", body)
    error = json.loads(text)["error"]
    assert (status, error["type"]) == (400, "invalid_request_error")
    assert cause in error["message"]


def test_other_refusals(server):
    with pytest.raises(openai.NotFoundError, match="this server has m"):
        server.client.completions.create(model="other", prompt="a")
    assert server.fetch("/v1/completions", b"", **{"Content-Length": str(2**25)})[0] == 413
    assert "error" in json.loads(server.fetch("/v1/embeddings", {})[2])
