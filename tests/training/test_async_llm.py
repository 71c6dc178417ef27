"""`AsyncLLM`, against `LLM`. Each test has an event loop of its own, and they share one engine."""

import asyncio
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
import torch
from support.checkpoints import read_tensors, write_model
from support.commands import in_process
from support.driving import answer, ids, random_tokens, run
from support.serving import is_running
from support.training import write_adapter

from samebits import (
    LLM,
    AsyncEngineArgs,
    AsyncLLM,
    PoolingParams,
    RequestOutputKind,
    SamplingParams,
    StructuredOutputsParams,
)
from samebits.torch import Policy

PROMPT = ids(random_tokens(30))
OPTIONS = {"return_sampling_mask": True, "logprobs_mode": "processed_logprobs"}
SAMPLED = SamplingParams(n=2, max_tokens=20, logprobs=1, prompt_logprobs=1, top_k=9, seed=3)
ENDLESS = SamplingParams(max_tokens=None, ignore_eos=True, logprobs=0, seed=1)


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folders = [tmp_path_factory.mktemp("model") for _ in range(2)]
    return [write_model(x, seed=n, max_position_embeddings=200_000) for n, x in enumerate(folders)]


@pytest.fixture(scope="module")
def lone(models):
    return [LLM(model, **OPTIONS) for model in models]


@pytest.fixture(scope="module")
def started(models):
    arguments = AsyncEngineArgs(model=str(models[0]), enforce_eager=True, **OPTIONS)
    with AsyncLLM.from_engine_args(arguments) as engine:
        yield engine


@pytest.fixture
def engine(started, models):
    yield started
    assert not started.get_num_unfinished_requests()
    asyncio.run(asyncio.wait_for(started.update_weights(models[0]), 60))  # nothing still runs


async def last(outputs):
    return [output async for output in outputs][-1]


async def under_way(engine, name="a", params=ENDLESS):
    await anext(outputs := engine.generate(PROMPT, params, name))
    return outputs


def assert_continues(output, makers):
    """Each segment is what a fresh engine gives for the tokens before it."""
    [choice] = output.outputs
    assert [x.fingerprint for x in choice.segments] == [llm.fingerprint for llm in makers]
    for llm, (_, start, stop) in zip(makers, choice.segments, strict=True):
        params = replace(ENDLESS, seed=None, noise_key=output.noise_key, max_tokens=stop - start)
        [made] = run(llm, PROMPT["prompt_token_ids"] + choice.token_ids[:start], params).outputs
        assert made.logprobs == choice.logprobs[start:stop]


def test_each_kind_of_output_has_llms_bits(engine, lone):
    async def outputs(kind):
        params = replace(SAMPLED, output_kind=kind)
        return [x async for x in engine.generate(PROMPT, params, kind.name)]

    async def main():
        return await asyncio.gather(*map(outputs, RequestOutputKind))

    (growing, deltas, [final]), expected = asyncio.run(main()), run(lone[0], PROMPT, SAMPLED)
    for output in (growing[-1], final):
        assert replace(output, request_id=expected.request_id, num_cached_tokens=0) == expected
        assert output.fingerprint == expected.fingerprint == engine.fingerprint
    assert deltas[0].prompt_logprobs == expected.prompt_logprobs and deltas[-1].finished
    for index, choice in enumerate(expected.outputs):
        pieces = [delta.outputs[index] for delta in deltas]
        assert "".join(x.text for x in pieces) == choice.text
        assert [entries for x in pieces for entries in x.logprobs] == choice.logprobs


def test_pooling_and_refusals(engine, lone):
    async def main():
        output = await last(engine.encode(PROMPT, PoolingParams(), "a"))
        assert answer(output) == answer(run(lone[0], PROMPT, PoolingParams()))
        with pytest.raises(ValueError, match="empty"):
            await last(engine.generate("", SAMPLED, "a"))
        running = await under_way(engine)
        with pytest.raises(ValueError, match="duplicate request id"):
            await last(engine.generate(PROMPT, SAMPLED, "a"))
        await running.aclose()

    asyncio.run(main())
    with pytest.raises(ValueError, match="needs an LLM"):
        Policy(engine)


def test_cancelling_a_task_frees_its_request(engine):
    async def main():
        task = asyncio.create_task(last(await under_way(engine)))
        await asyncio.sleep(0)
        task.cancel()
        await engine.wait_for_requests_to_drain(60)

    asyncio.run(main())


def test_an_abort_returns_the_tokens_so_far(engine, lone):
    async def main():
        running = await under_way(engine)
        final_only = replace(ENDLESS, output_kind=RequestOutputKind.FINAL_ONLY)
        digits = replace(ENDLESS, structured_outputs=StructuredOutputsParams(regex="[0-9]{9000}"))
        others = [engine.generate(PROMPT, *x) for x in ((final_only, "b"), (digits, "c"))]
        tasks = [asyncio.create_task(last(outputs)) for outputs in (running, *others)]
        await asyncio.sleep(0)
        await engine.abort(["a", "b", "c", "unknown"])
        return await asyncio.gather(*tasks)

    outputs = asyncio.run(main())
    assert [x.outputs[0].finish_reason for x in outputs] == ["abort"] * 3
    assert_continues(outputs[0], lone[:1])


@pytest.mark.parametrize("pauses", [False, True])
def test_an_update_lands_in_mid_answer(engine, models, lone, pauses):
    def refilled():
        """One buffer for each shape, as a trainer that gathers its shards has."""
        buffers = {}
        for name, values in read_tensors(models[1]).items():
            tensor = torch.from_numpy(values.astype(np.float32))
            yield name, buffers.setdefault(values.shape, torch.empty_like(tensor)).copy_(tensor)

    async def main():
        running = await under_way(engine)
        if pauses:
            await engine.pause_generation(mode="keep")
        fingerprint = await engine.update_weights(refilled(), "wait" if pauses else "continue")
        assert await engine.is_paused() == pauses and fingerprint == lone[1].fingerprint
        await engine.resume_generation()
        while (await anext(running)).fingerprint != fingerprint:
            pass
        await engine.pause_generation()
        await engine.resume_generation()
        return await last(running)

    assert_continues(asyncio.run(main()), lone)


def test_by_default_an_update_waits_and_later_requests_wait_for_it(engine, models, lone):
    async def main():
        running = await under_way(engine)
        updating = asyncio.create_task(engine.update_weights(models[1]))
        later = asyncio.create_task(last(engine.generate(PROMPT, SAMPLED, "b")))
        assert not (await asyncio.wait([updating, later], timeout=0.2))[0]
        await engine.abort("a")
        return await asyncio.gather(last(running), later, updating)

    first, later, _ = asyncio.run(main())
    assert_continues(first, lone[:1])
    assert answer(later) == answer(run(lone[1], PROMPT, SAMPLED))


def test_a_bad_update_changes_nothing(engine, models, lone):
    tensors = read_tensors(models[1]) | {"model.norm.weight": np.zeros(3, np.float32)}
    with pytest.raises(ValueError, match=r"model\.norm\.weight has shape"):
        asyncio.run(engine.update_weights(tensors))
    assert engine.fingerprint == lone[0].fingerprint


def test_requests_go_on_after_a_sleep(engine, lone):
    async def main():
        params = replace(ENDLESS, max_tokens=600)
        running = await under_way(engine, params=params)
        await engine.sleep(2, mode="keep")
        assert await engine.is_sleeping() and engine.get_num_unfinished_requests()
        await engine.wake_up()
        assert answer(await last(running)) == answer(run(lone[0], PROMPT, params))

    asyncio.run(main())


def test_adapters_follow_their_files(engine, models, lone, tmp_path):
    async def main():
        for seed in range(2):
            lora = write_adapter(tmp_path, models[0], seed)
            asked = (engine.generate(PROMPT, SAMPLED, x, lora_request=lora) for x in "ab")
            expected = run(lone[0], PROMPT, SAMPLED, lora_request=lora)
            for output in await asyncio.gather(*map(last, asked)):
                assert (answer(output), output.fingerprint) == (
                    answer(expected),
                    expected.fingerprint,
                )
        assert await engine.add_lora(lora) and await engine.list_loras() == {lora.lora_int_id}
        assert await engine.remove_lora(lora.lora_int_id) and not await engine.list_loras()
        assert not engine.model_config.named_adapters

    asyncio.run(main())


SCRIPT = """
import asyncio, samebits
print("once")
engine = samebits.AsyncLLM({model!r}, record={record!r})
params = samebits.SamplingParams(seed=1)
async def last(): return [x async for x in engine.generate("Hi", params, "a")][-1]

print("found", {call}.outputs[0].token_ids, engine._engine.pid)
"""


@pytest.mark.full
@pytest.mark.parametrize("in_notebook", [False, True])
def test_a_script_with_no_main_guard_or_with_a_running_loop(tiny, tmp_path, in_notebook):
    call = "(await last())" if in_notebook else "asyncio.run(last())"
    code = SCRIPT.format(model=str(tiny), record=str(tmp_path / "runs"), call=call)
    (script := tmp_path / "script.py").write_text(code)
    command = [sys.executable, *(["-m", "asyncio"] if in_notebook else [script])]
    printed = subprocess.run(
        command, input=code, capture_output=True, text=True, timeout=120
    ).stdout
    expected = run(LLM(tiny), "Hi", SamplingParams(seed=1)).outputs[0].token_ids
    assert printed.count("once") == 1 and f"found {expected}" in printed
    assert not is_running(printed.partition("]")[2].split()[0])
    assert in_process("replay", tmp_path / "runs")[0] == 0
