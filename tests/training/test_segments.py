"""Updates and aborts in mid-answer, against fresh engines that continue from the same tokens."""

import json
from dataclasses import replace

import pytest
from support.commands import in_process
from support.driving import (
    answer,
    assert_nothing_leaked,
    drain,
    greedy,
    ids,
    poison_new_blocks,
    random_tokens,
    run,
)
from support.marks import full_except
from support.training import write_adapter, write_trained

from samebits import LLM, PoolingParams, SamplingParams, StructuredOutputsParams
from samebits.rollouts import rollout_lines

PROMPT = random_tokens(21)
SAMPLED = SamplingParams(n=2, max_tokens=14, logprobs=1, noise_key=5, ignore_eos=True)
QUANTIZED_DRAFTS = {"method": "quantized", "num_speculative_tokens": 3, "adaptive": False}
CASES = {
    "plain": ("llama", {}),
    "swapped": ("llama", {"num_blocks": 14, "max_model_len": 40, "preemption_mode": "swap"}),
    "drafted": ("llama", {"speculative_config": QUANTIZED_DRAFTS}),
    "on disk": ("qwen3_5", {"kv_cache_dir": "kv"}),
    "windowed": ("mistral_windowed", {"max_num_batched_tokens": 9}),
    "looped": ("ouro", {}),
}


def step_until(engine, tokens, name="0"):
    while engine.requests.by_id[name].choices[-1].token_count < tokens:
        assert not any(output.finished for output in engine.step())


@pytest.mark.parametrize("case", full_except(CASES, "plain", "swapped"))
def test_each_token_has_the_bits_of_its_segments_weights(folders, tmp_path, monkeypatch, case):
    (family, options), _ = CASES[case], monkeypatch.chdir(tmp_path)
    versions = [folders[family], write_trained(tmp_path / "trained", folders[family])]
    llm = LLM(versions[0], block_size=4, **options)
    poison_new_blocks(llm)
    for index in range(3):
        llm.engine.add_request(str(index), ids([*PROMPT, index]), SAMPLED)
    for tokens, version in ((3, 1), (8, 0)):
        step_until(llm.engine, tokens)
        llm.update_weights(versions[version], running="continue")
    outputs, steps = drain(llm.engine)
    assert_nothing_leaked(llm)
    assert len(outputs["0"].outputs[1].segments) == 3
    assert case != "swapped" or any(step.swapped_sequences for step in steps)
    fresh = [LLM(folder, max_model_len=options.get("max_model_len")) for folder in versions]
    for output in outputs.values():
        for choice in output.outputs:
            for fingerprint, start, stop in choice.segments:
                [maker] = (x for x in fresh if x.fingerprint == fingerprint)
                before = [*output.prompt_token_ids, *choice.token_ids[:start]]
                made = run(maker, before, replace(SAMPLED, max_tokens=stop - start))
                assert made.outputs[choice.index].logprobs == choice.logprobs[start:stop]
            assert choice.segments[-1].stop == len(choice.token_ids) == 14


@pytest.mark.parametrize(
    "params",
    [greedy(2, prompt_logprobs=1), PoolingParams(task="token_embed")],
    ids=["scores", "rows"],
)
def test_a_half_read_prompt_starts_again(tiny, folders, params):
    llm = LLM(tiny, max_num_batched_tokens=8, block_size=4)
    llm.engine.add_request("0", ids(PROMPT), params)
    assert not llm.engine.step() + llm.engine.step()
    llm.update_weights(folders["stranger"], running="continue")
    assert answer(drain(llm.engine)[0]["0"]) == answer(
        run(LLM(folders["stranger"]), PROMPT, params)
    )


def test_an_aborted_answer_is_the_beginning_of_the_whole_one(tiny, folders):
    llm, params = LLM(tiny), replace(SAMPLED, stop=["a stop that holds text back"])
    llm.engine.add_request("0", ids(PROMPT), params)
    step_until(llm.engine, 4)
    with pytest.raises(ValueError, match="no_such"):
        llm.update_weights({"no_such.weight": None}, running="abort")
    step_until(llm.engine, 5)
    llm.update_weights(folders["stranger"], running="abort")
    [output] = llm.engine.step()
    assert output.finished and output.noise_key == 5
    for choice in output.outputs:
        cut = run(LLM(tiny), PROMPT, replace(params, max_tokens=len(choice.token_ids)))
        assert choice == replace(cut.outputs[choice.index], finish_reason="abort")
    assert_nothing_leaked(llm)


@pytest.fixture(scope="module")
def rollouts(folders, tmp_path_factory):
    """A looped model, its later weights, an adapter's flags, and lines whose answers span both."""
    folder, model = tmp_path_factory.mktemp("rollouts"), folders["ouro"]
    later, lora = write_trained(folder / "later", model), write_adapter(folder / "lora", model)
    history = {"exit_threshold": 0.6, "presence_penalty": 2, "min_tokens": 9}
    letters = StructuredOutputsParams(regex="[a-m]{6}[n-z]{20}")
    params = [replace(SAMPLED, **history), replace(SAMPLED, structured_outputs=letters), SAMPLED]
    llm = LLM(model)
    for index, own in enumerate(params):
        llm.engine.add_request(str(index), "Hi", own, lora_request=lora if index == 2 else None)
    step_until(llm.engine, 4, "1")
    llm.update_weights(later, running="continue")
    outputs = drain(llm.engine)[0]
    lines = [x for i, own in enumerate(params) for x in rollout_lines(outputs[str(i)], own)]
    return model, later, ["--lora-modules", f"a={lora.lora_path}"], list(map(json.loads, lines))


def audit(rollouts, path, lines, *checkpoints):
    path.write_text("".join(json.dumps(line) + "\n" for line in lines))
    later = ["--checkpoints", *checkpoints] if checkpoints else []
    return in_process("audit", rollouts[0], "--rollouts", path, *rollouts[2], *later)


def test_an_audit_confirms_each_segment_from_its_checkpoint(rollouts, tmp_path):
    _, later, _, lines = rollouts
    status, printed = audit(rollouts, tmp_path / "r", lines, later)
    assert status == 0 and "Confirmed: 12 segments, of 84 tokens" in printed
    status, printed = audit(rollouts, tmp_path / "r", lines)
    assert status == 1 and "Confirmed: 6 segments" in printed and "options: 6" in printed


def test_an_audit_finds_each_forgery(rollouts, tmp_path):
    _, later, _, [line, *_] = rollouts
    (first, second), tokens, logprobs = line["segments"], line["token_ids"], line["logprobs"]
    moved = [first | {"stop": first["stop"] + 1}, second | {"start": second["start"] + 1}]
    forgeries = [
        {"token_ids": [*tokens[:-1], tokens[-1] ^ 1]},
        {"logprobs": [*logprobs[:-1], logprobs[-1] * (1 + 2**-23)]},
        {"exit_loops": [5 - x for x in line["exit_loops"]]},
        {"segments": moved},
        {"segments": [first]},
        {"index": 1},
        {"noise_key": 6},
        {"token_ids": [10**6] * 14},
        {"sampling_params": line["sampling_params"] | {"max_tokens": 13}},
    ]
    status, printed = audit(rollouts, tmp_path / "r", [line, *(line | x for x in forgeries)], later)
    refuted = {int(x.split()[1].strip(",:")) for x in printed.splitlines()[:-1]}
    assert status == 1 and refuted == set(range(2, len(forgeries) + 2))
    with pytest.raises(ValueError, match=r"line 2 of .* is not a rollout: version"):
        audit(rollouts, tmp_path / "r", [line, line | {"version": 2}])


def test_a_record_replays_what_came_before_an_update(tiny, folders, tmp_path):
    with LLM(tiny, record=tmp_path) as llm:
        llm.engine.add_request("0", "Hi", replace(SAMPLED, n=1))
        step_until(llm.engine, 4)
        llm.update_weights(folders["stranger"], running="continue")
        [first, _] = drain(llm.engine)[0]["0"].outputs[0].segments
    expected = f"1 step, {first.stop} tokens: every bit is the same.\n"
    assert in_process("replay", tmp_path) == (0, expected)
