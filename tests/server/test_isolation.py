"""Nothing that one client sends harms another. `benchmarks/soak.py` measures the pauses."""

import json
import signal

import openai
import pytest
from support.checkpoints import write_model
from support.hostile import FAILS_A_STEP, FAILS_TO_BUILD, FORMS, POISONED
from support.serving import Server, is_running, wait_for

LENGTH = 300_000
ENDLESS = {"prompt": [5], "max_tokens": LENGTH, "ignore_eos": True}
YES = {"structured_outputs": {"choice": ["yes"]}}


@pytest.fixture(scope="module")
def roomy(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("roomy"), max_position_embeddings=LENGTH)


@pytest.fixture(scope="module")
def server(roomy):
    with Server(roomy, "--max-num-seqs", 8, env=POISONED) as started:
        yield started


def refusal(server, body, status=400):
    found, _, text = server.fetch("/v1/completions", {"prompt": "a"} | body)
    assert found == status, text[:500]
    return json.loads(text)["error"]["message"]


@pytest.mark.full
def test_hostile_constraints_are_refused_beside_a_stream(server):
    body = {"max_tokens": 2000, "ignore_eos": True}
    chunks = server.complete([5], True, **body)
    for form in FORMS.values():
        assert len(refusal(server, {"structured_outputs": form})) < 700
    assert (
        "".join(x.choices[0].text for x in chunks) == server.complete([5], **body).choices[0].text
    )
    assert server.complete("a", **YES).choices[0].text == "yes"


@pytest.mark.full
def test_a_client_that_leaves_takes_its_compile_along(server):
    """Left to run, these would keep the sandbox busy for longer than `fetch` waits."""
    for length in range(400):
        body = {"prompt": "a", "structured_outputs": {"regex": "(a|)" * (9000 + length)}}
        with server.send("/v1/completions", body):
            server.fetch("/health")
    assert "too complex" in refusal(server, {"structured_outputs": FORMS["empty alternatives"]})


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ({"unknown": [[]] * 4_000_000}, "limit of 524288 lists"),
        ({"unknown": [0] * 5_000_000}, "limit of 4194304 values"),
        ({"n": 128, "allowed_token_ids": [5] * 2_000_000}, "at most 1048576"),
        ({"prompt": [5] * 290_000, "n": 128}, "prompt tokens times n"),
        ({"prompt": [5] * 2000, "n": 128, "prompt_logprobs": 20}, "prompt logprobs"),
        ({"bad_words": ["a"] * 4097}, "at most 4096"),
    ],
    ids=["lists", "values", "ids", "tokens", "logprobs", "words"],
)
def test_each_limit_names_itself(server, body, cause):
    assert cause in refusal(server, body)


def test_a_request_of_many_prompts_leaves_room_for_others(server):
    with server.send("/v1/completions", ENDLESS | {"prompt": [[5]] * 1024}):
        wait_for(lambda: server.metric("num_requests_running") == 6)
        assert server.metric("num_requests_waiting") == 1018
        assert server.complete("a", **YES).choices[0].text == "yes"
    server.wait_until_idle()


def test_prompts_that_enter_in_turn_get_their_own_answers(server):
    prompts = [[5 + i % 50] * (2 + i % 7) for i in range(100)]
    body = {"max_tokens": 3, "n": 2, "echo": True, "logprobs": 1, "seed": 0, "temperature": 1}
    together = server.complete(prompts, **body).choices
    for i in (0, 41, 99):
        alone = server.complete(prompts[i], **body).choices
        assert [x.logprobs for x in together[2 * i : 2 * i + 2]] == [x.logprobs for x in alone]


@pytest.mark.parametrize(
    ("prompt", "cause"), [(FAILS_A_STEP, "in the step"), (FAILS_TO_BUILD, "in the request")]
)
def test_the_engines_own_error_is_a_500_for_its_request_alone(server, prompt, cause):
    before = server.complete("a").choices[0].text
    assert "ValueError" in refusal(server, {"prompt": prompt, "n": 2}, 500)
    with pytest.raises(openai.APIError, match="the engine failed"):
        list(server.complete(prompt, stream=True))
    assert f"a bug {cause}" in server.log
    assert server.complete("a").choices[0].text == before
    server.wait_until_idle()


@pytest.mark.full
def test_shutdown_does_not_wait_for_ever(roomy):
    with Server(roomy, "--shutdown-timeout", 1) as server:
        with server.send("/v1/completions", ENDLESS | {"stream": True, "logprobs": 20, "n": 16}):
            wait_for(lambda: server.metric("generation_tokens_total") > 5000)
            server.process.send_signal(signal.SIGTERM)
            assert server.process.wait(25) == 0
        assert not is_running(server.engine_pid) and "Traceback" not in server.log


@pytest.mark.full
def test_a_trace_file_that_is_something_else_is_one_line(tiny, tmp_path):
    (tmp_path / "notes").write_text("mine")
    with pytest.raises(AssertionError, match=r"error: .*notes") as caught:
        Server(tiny, "--trace-file", tmp_path / "notes")
    assert "Traceback" not in str(caught.value) and (tmp_path / "notes").read_text() == "mine"
