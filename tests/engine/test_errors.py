"""A choice that cannot go on ends with an error, and takes no other with it."""

import numpy as np
import pytest
from support.checkpoints import edit_tensors, read_tensors
from support.driving import answer, assert_nothing_leaked, drain, greedy, ids, run

from samebits import LLM, SamplingParams
from samebits.util.errors import EngineError


def plant_nan(folder, name, place):
    weight = read_tensors(folder)[name].copy()
    weight[place] = np.nan
    edit_tensors(folder, {name: weight})


@pytest.mark.parametrize("quantization", [None, "int8", "int4"])
@pytest.mark.parametrize(
    "name",
    [
        "lm_head",
        "model.norm",
        "model.layers.0.input_layernorm",
        "model.layers.0.self_attn.q_proj",
        "model.layers.0.self_attn.k_proj",
        "model.layers.1.self_attn.v_proj",
        "model.layers.1.mlp.gate_proj",
    ],
)
def test_a_nan_in_the_weights_is_an_error_and_no_answer(copy, name, quantization):
    weight = f"{name}.weight"
    plant_nan(copy, weight, (3,) * read_tensors(copy)[weight].ndim)
    with LLM(copy, quantization=quantization) as llm:
        output = run(llm, "hello", SamplingParams(n=2, allowed_token_ids=[9], logprobs=1))
        assert_nothing_leaked(llm)
    for choice in output.outputs:
        assert (choice.finish_reason, choice.token_ids, choice.logprobs) == ("error", [], [])
        assert "not finite" in choice.stop_reason


def test_a_nan_stays_in_its_own_request(copy, llm):
    plant_nan(copy, "model.embed_tokens.weight", 9)
    ngram = {"method": "ngram", "num_speculative_tokens": 3, "adaptive": False}
    params = [greedy(allowed_token_ids=[9]), greedy(allowed_token_ids=[5, 6, 7])]
    with LLM(copy, speculative_config=ngram) as broken:
        failed, other = broken.generate([ids([5, 6, 7] * 3)] * 2, params)
    assert (failed.outputs[0].token_ids, failed.outputs[0].finish_reason) == ([9], "error")
    assert answer(other) == answer(run(llm, [5, 6, 7] * 3, params[1]))


def test_forbidding_every_token_is_an_error(llm):
    [a] = llm.get_tokenizer().encode("a")
    [choice] = run(llm, "hi", SamplingParams(allowed_token_ids=[a], bad_words=["aa"])).outputs
    assert (choice.text, choice.finish_reason) == ("a", "error")
    assert "every token is forbidden" in choice.stop_reason


def test_a_failed_step_can_end_just_the_requests_in_it(tiny, llm, monkeypatch):
    small = LLM(tiny, max_num_seqs=2)
    for name, n in {"inside": 3, "outside": 1}.items():
        small.engine.add_request(name, ids([5] * 40), greedy(n=n))
    monkeypatch.setattr(small.engine.parts.scheduler, "max_seqs", 1)
    small.engine.step()
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(small.engine.parts.executor.runner, "_core", lambda *_, **__: 1 / 0)
        small.engine.step()
    [failed] = small.engine.fail_step(EngineError("the cause"))
    assert failed.request_id == "inside" and failed.finished
    assert {(x.finish_reason, x.stop_reason) for x in failed.outputs} == {("error", "the cause")}
    assert answer(drain(small.engine)[0]["outside"]) == answer(run(llm, [5] * 40, greedy()))
    assert_nothing_leaked(small)


def test_aborting_all_just_after_a_failed_step_ends_every_request(tiny, monkeypatch):
    engine = LLM(tiny, max_num_seqs=1).engine
    for name in "ab":
        engine.add_request(name, ids([5] * 4), greedy())
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(engine.parts.executor.runner, "_core", lambda *_, **__: 1 / 0)
        engine.step()
    assert [x.request_id for x in engine.fail_step(EngineError("a bug"))] == ["a"]
    engine.interrupt("ab")
    [aborted] = engine.step()
    assert (aborted.request_id, aborted.outputs[0].finish_reason) == ("b", "abort")
    assert not engine.has_unfinished_requests()
