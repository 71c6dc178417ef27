"""The disk tier. Every answer is compared with that of an engine that has no cache at all."""

import threading

import pytest
from support.disk import PARAMS, PROMPT, cached
from support.driving import (
    answer,
    greedy,
    ids,
    random_tokens,
    run,
)
from support.families import COSTLY, HAS_STATES
from support.images import picture, seeing
from support.schedules.driver import lone_engine
from support.serving import wait_for
from support.training import write_adapter

from samebits import LLM
from samebits.storage import directory, disk

KINDS = ["llama", "gemma4", "mistral_windowed", "gpt_oss", "qwen3_5", "lfm2", "ouro", "huginn"]


@pytest.mark.parametrize("family", [*KINDS, *COSTLY])
def test_a_restart_finds_the_prompt_and_the_next_turn(folders, family, tmp_path):
    model = folders[family]
    assert cached(model, tmp_path, max_num_batched_tokens=9) == 0
    assert cached(model, tmp_path, params=greedy(n=2, temperature=1, seed=0), threads=1) == 68
    said = run(lone_engine(model), PROMPT, PARAMS).outputs[0].token_ids
    drafts = {"method": "draft_model", "model": folders["lfm2"], "num_speculative_tokens": 3}
    assert cached(model, tmp_path, [*PROMPT, *said, 7], speculative_config=drafts) == 88
    parted = [cached(model, tmp_path, [*PROMPT[:41], *[last] * 30]) for last in (7, 8)]
    assert parted == [0 if family in HAS_STATES else 40, 40]


def test_early_exits_and_images_are_in_the_keys(folders, tmp_path):
    exits = greedy(20, exit_threshold=0.3)
    cached(folders["ouro"], tmp_path, params=exits)
    said = run(lone_engine(folders["ouro"]), PROMPT, exits).outputs[0].token_ids
    assert cached(folders["ouro"], tmp_path, PROMPT + said) == 68
    prompts = [seeing("idefics3", picture(40, 16, seed=seed), "What is it?") for seed in (0, 1, 0)]
    first, other, again = (cached(folders["idefics3"], tmp_path, prompt) for prompt in prompts)
    assert first == 0 and other < 30 < again


def test_only_what_decides_a_block_keeps_engines_apart(folders, tiny, tmp_path):
    cached(tiny, tmp_path)
    assert (
        cached(tiny, tmp_path, answering={"max_model_len": 100, "chat_template": "{{ 1 }}"}) == 68
    )
    for options in ({"quantization": "int8"}, {"kv_cache_dtype": "float32"}, {"block_size": 8}):
        assert cached(tiny, tmp_path, answering=options) == 0
    assert cached(folders["stranger"], tmp_path / "other") == 0
    assert cached(tiny, tmp_path, lora=write_adapter(tmp_path / "lora", tiny)) == 0
    salted = [cached(tiny, tmp_path, ids(PROMPT) | {"cache_salt": salt}) for salt in "aba"]
    assert salted == [0, 0, 68]
    lengths = [{"max_model_len": length} for length in (16, 17, 99)]  # LongRoPE changes past 16
    found = [cached(folders["phi3"], tmp_path, PROMPT[:9], greedy(2), answering=x) for x in lengths]
    assert found == [0, 0, 8]


def test_an_update_changes_what_is_found(folders, tiny, tmp_path):
    with LLM(tiny, kv_cache_dir=tmp_path, block_size=4) as llm:
        for model, hit in ((tiny, 0), (folders["stranger"], 0), (tiny, 68)):
            llm.update_weights(model)
            llm.engine.parts.offload.disk.writer.flush()
            output = run(llm, PROMPT, PARAMS)
            assert output.num_cached_tokens == hit
            assert answer(output) == answer(run(lone_engine(model), PROMPT, PARAMS))


def test_a_shared_prefix_is_read_once_and_each_prompt_is_looked_up(tiny, tmp_path):
    other = random_tokens(30, seed=1)
    for prompt in (PROMPT, other):
        cached(tiny, tmp_path, prompt)
    prompts = [[*PROMPT[:41], last] for last in range(5, 11)] + [other]
    with LLM(tiny, kv_cache_dir=tmp_path, block_size=4) as llm:
        outputs = llm.generate(prompts, PARAMS, use_tqdm=False)
        assert llm.engine.stats().disk_hits == 40 + 28
    assert [output.num_cached_tokens for output in outputs] == [40] * 6 + [28]
    assert list(map(answer, outputs)) == [
        answer(run(lone_engine(tiny), x, PARAMS)) for x in prompts
    ]


def test_a_late_read_is_computed(tiny, tmp_path, monkeypatch):
    cached(tiny, tmp_path)
    over = threading.Event()
    monkeypatch.setattr(disk, "GRACE_SECONDS", 0.01)
    monkeypatch.setattr(directory.Directory, "read", lambda *_: not over.wait(60))
    assert cached(tiny, tmp_path) == 0
    over.set()


def test_a_request_that_is_overtaken_during_its_read_keeps_the_hit(tiny, tmp_path, monkeypatch):
    prompts = {"patient": PROMPT, "urgent": PROMPT[::-1]}
    for prompt in prompts.values():
        cached(tiny, tmp_path, prompt)
    may_read, read = threading.Event(), directory.Directory.read
    monkeypatch.setattr(directory.Directory, "read", lambda *x: may_read.wait() and read(*x))
    options = {"scheduling_policy": "priority", "preemption_mode": "swap", "max_num_seqs": 3}
    with LLM(tiny, kv_cache_dir=tmp_path, block_size=4, **options) as llm:
        engine, outputs = llm.engine, {}

        def step():
            outputs.update({output.request_id: output for output in engine.step()})

        engine.add_request("running", ids([5]), PARAMS, priority=1)
        step()
        for name, priority in (("patient", 2), ("urgent", 1)):
            engine.add_request(name, ids(prompts[name]), PARAMS, priority=priority)
            step()
        may_read.set()
        while "patient" not in outputs:
            wait_for(
                lambda: all(x.future.done() for x in engine.parts.offload.disk._reads.values())
            )
            step()
        engine.add_request("preempting", ids([6]), PARAMS, priority=0)
        step()
        assert engine.stats().swap_bytes > 0
        while engine.has_unfinished_requests():
            step()
        assert engine.stats().swap_bytes == 0
    for name, prompt in prompts.items():
        assert outputs[name].num_cached_tokens == 68
        assert answer(outputs[name]) == answer(run(lone_engine(tiny), prompt, PARAMS))


def test_options_that_cannot_work(tiny, tmp_path):
    with pytest.raises(ValueError, match="kv_cache_dir cannot be used"):
        LLM(tiny, kv_cache_dir=tiny / "config.json")
    with pytest.raises(ValueError, match="enable_prefix_caching"):
        LLM(tiny, kv_cache_dir=tmp_path, enable_prefix_caching=False)
