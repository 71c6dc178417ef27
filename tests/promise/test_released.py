"""What users stored with an earlier release, and programs that they wrote against it."""

import dataclasses
import importlib
import json
import math
import pickle
import runpy
import shutil

import pytest
from support.checkpoints import DATA, TINY, edit_json
from support.commands import in_process, samebits
from support.goldens import digest
from support.pinned import (
    MODELS,
    MODELS_ON_DISK,
    ask_through_disk,
    fixed_library_versions,
    open_model,
)

from samebits import LLM, SamplingParams
from samebits.batch.audit import audit
from samebits.config import EngineConfig
from samebits.tools.timeline import read_lanes

STORED, SECOND, THIRD = (DATA / "released" / x for x in ("0.1.0", "0.2.0", "0.3.0"))
OUTPUT = (STORED / "batch-output.jsonl").read_bytes()
FINISHED = b"".join(OUTPUT.splitlines(keepends=True)[:6])


def upgraded(params):
    """The changelog's upgrade step for a seeded request."""
    return dataclasses.replace(params, noise_key=params.seed)


@pytest.mark.parametrize(
    "path",
    [
        *(f"samebits:{name}" for name in ("LLM", "SamplingParams", "StructuredOutputsParams")),
        *(f"samebits:{name}" for name in ("RequestOutput", "CompletionOutput", "Logprob")),
        "samebits:__version__",
        "samebits.llm:LLM",
        "samebits.config:EngineConfig",
        "samebits.config:SpeculativeConfig",
        "samebits.params:SamplingParams",
        "samebits.outputs:RequestOutput",
        "samebits.engine:Engine",
        "samebits.engine:StepRecord",
        "samebits.cli:main",
        *(f"samebits:{name}" for name in ("EngineArgs", "LoRARequest", "PoolingParams")),
        *(f"samebits:{name}" for name in ("PoolingOutput", "PoolingRequestOutput")),
        *(f"samebits:{name}" for name in ("TextPrompt", "TokensPrompt")),
        "samebits.engine_args:EngineArgs",
        "samebits.inputs:TokensPrompt",
        "samebits.sampling_params:StructuredOutputsParams",
        "samebits.torch:Policy",
        *(f"samebits.trl:{name}Trainer" for name in ("GRPO", "RLOO", "Distillation")),
        *(f"samebits:{name}" for name in ("AsyncLLM", "AsyncLLMEngine", "AsyncEngineArgs")),
        "samebits:compare",
        "samebits.rollouts:rollout_lines",
    ],
)
def test_public_import_paths(path):
    module, name = path.split(":")
    assert hasattr(importlib.import_module(module), name)


def test_pickles_open_and_their_request_gets_the_same_output():
    old = pickle.loads((STORED / "objects.pickle").read_bytes())
    drafts = {"method": "self", "num_speculative_tokens": 2, "adaptive": False}
    assert old["config"] == EngineConfig(speculative_config=drafts)
    with LLM(TINY / "ouro") as llm:
        llm.engine.add_request("a", "hi", upgraded(old["params"]))
        while llm.engine.has_unfinished_requests():
            [output] = llm.engine.step()
        assert output == old["output"] and llm.engine.last_step.grants == old["step"].grants


def test_pickles_of_the_second_release_open_and_their_requests_get_the_same_outputs():
    old = pickle.loads((SECOND / "objects.pickle").read_bytes())
    stored = {"kv_cache_dir": "kv", "pooler_config": {"pooling_type": "MEAN"}, "pack_weights": True}
    assert old["config"] == EngineConfig(**stored)
    assert (old["args"].model, old["args"].block_size, old["lora"].lora_path) == (
        "model",
        4,
        "folder",
    )
    with LLM(TINY / "ouro", return_sampling_mask=True) as llm:
        [chat] = llm.chat([{"role": "user", "content": "hi"}], upgraded(old["params"]))
        assert chat == old["chat"] and chat.outputs[0].message == old["chat"].outputs[0].message
        llm.engine.add_request("a", "hi", upgraded(old["params"]))
        while llm.engine.has_unfinished_requests():
            [output] = llm.engine.step()
        assert output == old["stepped"] and llm.engine.last_step.grants == old["step"].grants
        assert llm.embed("hi", old["pooling"])[0].outputs == old["embedding"].outputs


@pytest.mark.parametrize("release", [STORED, SECOND], ids=lambda path: path.name)
def test_a_program_prints_what_it_did(release, capsys, monkeypatch):
    monkeypatch.setattr("sys.argv", ["program.py", str(TINY / "ouro")])
    for module in ("samebits", "samebits.sampling_params"):
        monkeypatch.setattr(f"{module}.SamplingParams", lambda **x: upgraded(SamplingParams(**x)))
    runpy.run_path(release / "program.py")
    assert capsys.readouterr().out == (release / "program.txt").read_text()


@pytest.mark.parametrize(("release", "numerics"), [(SECOND, 2), (THIRD, 3)], ids=["0.2.0", "0.3.0"])
@pytest.mark.parametrize("name", MODELS)
def test_fingerprints_change_only_with_the_numerics_version(
    name, release, numerics, tmp_path, monkeypatch
):
    for module in ("loading.fingerprint", "intake.checked"):
        monkeypatch.setattr(f"samebits.{module}.NUMERICS", numerics)
    with fixed_library_versions(), open_model(name, tmp_path) as llm:
        assert llm.fingerprint == json.loads((release / "fingerprints.json").read_text())[name]


@pytest.mark.parametrize("release", [SECOND, THIRD], ids=lambda path: path.name)
@pytest.mark.parametrize("name", MODELS_ON_DISK)
def test_a_stored_disk_tier_is_still_hit(name, release, tmp_path):
    output = ask_through_disk(name, tmp_path, shutil.copytree(release / "disk", tmp_path / "disk"))
    assert output.num_cached_tokens == 16
    assert digest(output) == json.loads((release / "disk.json").read_text())[name]


def test_a_trace_is_still_drawn(tmp_path):
    _, lanes = read_lanes(STORED / "trace.jsonl", 0, math.inf)
    assert list(lanes) == ["a", "b", "c"]
    assert {kind for lane in lanes.values() for kind in lane.marks} == {"cache hit", "preempted"}
    assert any(lane.bars["accepted drafts"] for lane in lanes.values())
    assert samebits("timeline", STORED / "trace.jsonl", "-o", tmp_path / "a.svg").returncode == 0
    assert "chunked prefill on" in (tmp_path / "a.svg").read_text()


def resume(model, target, *flags):
    target.write_bytes(OUTPUT[: len(FINISHED) + 100])  # as a kill in mid-line leaves it
    return samebits("run-batch", model, "-i", STORED / "batch-input.jsonl", "-o", target, *flags)


def audited(release, output):
    findings = []
    counts = audit(
        str(TINY / "ouro"), EngineConfig(), release / "batch-input.jsonl", output, findings.append
    )
    assert not findings
    return counts["true"], counts["earlier"], counts["errors"]


@pytest.mark.parametrize(
    ("release", "answers", "errors"), [(STORED, 5, 3), (SECOND, 10, 1)], ids=["0.1.0", "0.2.0"]
)
@pytest.mark.full
def test_a_batch_passes_its_audit_and_resumes(release, answers, errors, tmp_path):
    assert audited(release, release / "batch-output.jsonl") == (answers, answers, errors)
    *finished, cut, _ = (release / "batch-output.jsonl").read_bytes().splitlines(keepends=True)
    (target := tmp_path / "out").write_bytes(b"".join(finished) + cut[:100])
    result = samebits("run-batch", TINY / "ouro", "-i", release / "batch-input.jsonl", "-o", target)
    assert f"checking {answers - 2} answers" in result.stderr and result.returncode == 0
    kept = [line for line in finished if not json.loads(line)["error"]]
    assert set(kept) < set(target.read_bytes().splitlines(keepends=True))
    assert audited(release, target) == (answers, answers - 2, errors)


def test_a_batch_of_the_third_release_passes_its_audit_and_keeps_its_finished_lines(tmp_path):
    assert audited(THIRD, THIRD / "batch-output.jsonl")[::2] == (11, 1)
    *finished, cut, _ = (THIRD / "batch-output.jsonl").read_bytes().splitlines(keepends=True)
    (target := tmp_path / "out").write_bytes(b"".join(finished) + cut[:100])
    files = ("-i", THIRD / "batch-input.jsonl", "-o", target)
    in_process("run-batch", TINY / "ouro", *files, "--served-model-name", "m")
    kept = [line for line in finished if not json.loads(line)["error"]]
    assert set(kept) < set(target.read_bytes().splitlines(keepends=True))
    assert audited(THIRD, target)[::2] == (11, 1)


@pytest.mark.full
def test_a_batch_under_an_engine_seed_goes_on_with_the_answers_that_it_would_have_had(tmp_path):
    def texts(path):
        lines = map(json.loads, path.read_text().splitlines())
        return [line["response"]["body"]["choices"][0]["text"] for line in lines]

    whole, target = SECOND / "engine-seed-output.jsonl", tmp_path / "out"
    target.write_text("".join(whole.read_text().splitlines(keepends=True)[:3]))
    command = ["run-batch", TINY / "ouro", "-i", SECOND / "engine-seed-input.jsonl", "-o", target]
    assert "was begun with another --seed" in samebits(*command, "--seed", 2).stderr
    assert samebits(*command, "--seed", 1).returncode == 0 and texts(target) == texts(whole)


@pytest.mark.full
@pytest.mark.parametrize("change", ["last bits", "chat template"])
def test_a_batch_whose_answers_would_differ_is_refused(tmp_path, change):
    model, flags = shutil.copytree(TINY / "ouro", tmp_path / "model"), []
    if change == "last bits":
        flags, line = ["--kv-cache-dtype", "float32"], 1
    else:
        edit_json(model / "tokenizer_config.json", chat_template="{{ messages[0].content }}")
        line = 5
    result = resume(model, tmp_path / "out", *flags)
    assert result.returncode == 1 and f"line {line} of the input now gets another" in result.stderr
    assert (tmp_path / "out").read_bytes() == FINISHED
