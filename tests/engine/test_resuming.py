"""One engine takes over from another, with and without a snapshot. No Ray is involved."""

import pickle

import pytest
from support.driving import (
    assert_nothing_leaked,
    drain,
    granted,
    ids,
    poison_new_blocks,
    random_tokens,
    run,
)
from support.images import picture, seeing

from samebits import LLM, SamplingParams, StructuredOutputsParams
from samebits.engine.request import ResumeState

PROMPT = random_tokens(23)
DEPTHS = {"llama": {}, "ouro": {"exit_threshold": 0.6}, "huginn": {"max_loops": 2}}


def sampled(**options):
    defaults = {"seed": 3, "max_tokens": 12, "logprobs": 1, "ignore_eos": True}
    return SamplingParams(frequency_penalty=0.5, **defaults | options)


def submit(llm, params, resume, prompt=PROMPT):
    engine = llm.engine
    request = engine.build("r", engine.intake.check(ids(prompt), params), resume)
    engine.submit([request])
    return request


def history_of(output, cuts):
    pairs = (list(zip(x.token_ids, x.exit_loops, strict=True)) for x in output.outputs)
    return tuple(own[:cut] for own, cut in zip(pairs, cuts, strict=True))


def prefill(llm, params):
    request = submit(llm, params, ResumeState(prefill_only=True))
    output = drain(llm.engine)[0]["r"]
    assert [len(x.token_ids) for x in output.outputs] == [1] * params.n
    snapshot = pickle.loads(pickle.dumps(request.snapshot))
    return ResumeState(history=history_of(output, [1] * params.n), snapshot=snapshot)


def assert_continues(llm, params, resume, expected):
    """Check that a resumed request gives the expected answer.

    Returns how many positions it computed.
    """
    submit(llm, params, resume)
    outputs, steps = drain(llm.engine)
    for ours, theirs, old in zip(
        outputs["r"].outputs, expected.outputs, resume.history, strict=True
    ):
        for name in ("token_ids", "text", "exit_loops", "finish_reason", "stop_reason"):
            assert getattr(ours, name) == getattr(theirs, name)
        assert ours.logprobs[len(old) :] == theirs.logprobs[len(old) :]
    if not all(resume.history):
        assert outputs["r"].prompt_logprobs == expected.prompt_logprobs
    assert_nothing_leaked(llm)
    return granted(steps, "r")


@pytest.mark.parametrize("family", DEPTHS)
def test_a_request_resumes_from_any_point(folders, family):
    params = sampled(n=3, prompt_logprobs=1, **DEPTHS[family])
    with LLM(folders[family]) as first, LLM(folders[family], block_size=4) as second:
        expected = run(first, PROMPT, params)
        poison_new_blocks(second)
        for cuts in [(1, 0, 0), (0, 5, 12), (12, 12, 11), (12, 3, 7)]:
            assert_continues(
                second, params, ResumeState(history=history_of(expected, cuts)), expected
            )
        with pytest.raises(ValueError, match="nothing to resume"):
            submit(second, params, ResumeState(history=history_of(expected, [12] * 3)))


def test_a_stop_string_a_character_and_a_grammar_span_the_cut(llm):
    form = StructuredOutputsParams(regex="é€[ab]{3}(STOP!)?")
    params = sampled(structured_outputs=form, stop="STOP", max_tokens=30, logit_bias={2: -100})
    expected = run(llm, PROMPT, params)
    [choice] = expected.outputs
    assert choice.stop_reason == "STOP" and len(choice.token_ids) == 12
    for cut in range(12):
        assert_continues(llm, params, ResumeState(history=history_of(expected, [cut])), expected)


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("llama", {"enable_prefix_caching": False}),
        ("llama", {"max_num_seqs": 1}),
        ("ouro", {}),
        ("ouro", {"kv_layout": "shared"}),
        ("huginn", {}),
    ],
)
def test_a_snapshot_leaves_nothing_to_recompute(folders, family, options):
    params, options = sampled(n=3, **DEPTHS[family]), options | {"block_size": 4}
    with LLM(folders[family], **options) as first, LLM(folders[family], **options) as second:
        resume = prefill(first, params)
        assert_nothing_leaked(first)
        poison_new_blocks(second)
        assert assert_continues(second, params, resume, run(first, PROMPT, params)) == 3 * 11


def test_a_draft_model_catches_up_after_a_snapshot(tiny):
    drafting = {"model": tiny, "num_speculative_tokens": 3, "adaptive": False}
    with LLM(tiny) as first, LLM(tiny, speculative_config=drafting) as second:
        resume = prefill(first, sampled())
        assert_continues(second, sampled(), resume, run(first, PROMPT, sampled()))
        assert second.engine.last_step.accepted


def test_a_snapshot_waits_for_admission_and_can_be_aborted_there(tiny):
    with LLM(tiny, block_size=4, num_blocks=10) as llm:
        resume = prefill(llm, sampled())
        llm.engine.add_request("other", ids([7] * 30), sampled(max_tokens=5))
        llm.engine.step()
        submit(llm, sampled(), resume)
        llm.engine.step()
        assert (
            list(llm.engine.last_step.grants) == ["other"]
            and llm.engine.parts.offload.snapshots.bytes
        )
        llm.engine.abort_request("r")
        assert not llm.engine.parts.offload.snapshots.bytes
        submit(llm, sampled(), resume)
        assert granted(drain(llm.engine)[1], "r") == 11


@pytest.mark.parametrize(
    ("options", "prompt", "cause"),
    [
        ({"kv_cache_dtype": "float32"}, PROMPT, "fingerprint"),
        ({"max_model_len": 100}, PROMPT, "fingerprint"),
        ({"block_size": 8}, PROMPT, "block_size"),
        ({}, PROMPT[::-1], "does not match"),
    ],
)
def test_a_foreign_snapshot_is_refused(tiny, options, prompt, cause):
    with LLM(tiny) as first, LLM(tiny, **options) as second:
        with pytest.raises(ValueError, match=cause):
            submit(second, sampled(), prefill(first, sampled()), prompt)
        assert_nothing_leaked(second)


def test_a_snapshot_of_other_images_is_refused(folders):
    with LLM(folders["idefics3"], block_size=4) as llm:
        engine, params = llm.engine, sampled()
        one, other = (
            engine.intake.check(seeing("idefics3", picture(9, 9, seed=x), "?"), params)
            for x in (0, 1)
        )
        engine.submit([request := engine.build("r", one, ResumeState(prefill_only=True))])
        history = history_of(drain(engine)[0]["r"], [1])
        resume = ResumeState(history=history, snapshot=request.snapshot)
        assert one.tokens == other.tokens and engine.build("same", one, resume).snapshot
        with pytest.raises(ValueError, match="does not match this request's tokens"):
            engine.build("other", other, resume)
