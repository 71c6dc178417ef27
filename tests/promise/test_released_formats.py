"""The formats that began with release 0.3.0, as `support/pinning.py` wrote them."""

import json
import math
import pickle
import runpy
import shutil
from unittest import mock

import pytest
import torch
from support import pinning
from support.checkpoints import DATA, TINY, write_model
from support.commands import in_process
from support.driving import drain, greedy
from support.pinned import fixed_library_versions
from support.records import episodes
from support.serving import Server
from support.training import write_trained

from samebits import LLM
from samebits.comparison import side
from samebits.config import EngineConfig
from samebits.head_training import answers, fitting
from samebits.tools.timeline import read_lanes

STORED, MODEL = DATA / "released" / "0.3.0", TINY / "ouro"


@pytest.fixture
def stored(tmp_path):
    """A copy, since opening may write."""
    return shutil.copytree(STORED, tmp_path / "stored")


def test_a_record_replays_and_forks(stored):
    chat, responses = episodes(record := stored / "record")
    assert chat["steps"] == responses["steps"] == 2
    status, printed = in_process("replay", record, "--model", MODEL)
    assert status == 0 and printed.startswith("4 steps")
    in_process("fork", record, chat["id"], "--step", 2, "--message", "Or?", "--model", MODEL)
    assert len(episodes(record)) == 3


@pytest.mark.full
def test_a_stored_response_is_continued(stored):
    first, second = json.loads((stored / "responses.json").read_text())
    with Server(MODEL, "--record", stored / "record") as server:
        assert server.json(f"/v1/responses/{first['id']}") == first
        body = pinning.FOLLOW_UP | {"previous_response_id": first["id"]}
        again = server.json("/v1/responses", body)
    assert all(again[key] == second[key] for key in ("prompt_token_ids", "token_ids"))


def test_rollouts_pass_their_audit_and_their_trace_is_read(tmp_path):
    later = ("--checkpoints", write_trained(tmp_path / "later", MODEL))
    with fixed_library_versions():
        status, printed = in_process(
            "audit", MODEL, "--rollouts", STORED / "rollouts.jsonl", *later
        )
    assert status == 0 and "Confirmed: 2 segments, of 8 tokens" in printed
    assert list(read_lanes(STORED / "trace.jsonl", 0, math.inf)[1]) == ["a"]


def test_a_comparison_resumes_without_answering_again(stored, monkeypatch):
    monkeypatch.delattr(side, "describe_request")
    with fixed_library_versions():
        found = pinning.compare_items(MODEL, stored / "comparison-progress")
    assert found == json.loads((stored / "comparison.json").read_text())


def acceptance(model, head):
    """The share of kept drafts in a greedy answer that the head was trained on."""
    drafts = {"model": str(head), "adaptive": False, "num_speculative_tokens": 2}
    with LLM(model, speculative_config=drafts) as llm:
        llm.engine.add_request("a", pinning.ASKS[6]["prompt"], greedy(16))
        steps = drain(llm.engine)[1]
    return sum(x.accepted for x in steps) / sum(x.drafted for x in steps)


def test_a_trained_head_still_drafts_well(tmp_path):
    assert acceptance(write_model(tmp_path / "small", **pinning.SMALL), STORED / "head") > 0.5


@pytest.mark.full
@pytest.mark.parametrize("has_bfloat16", [False, True])
def test_an_unfinished_training_goes_on_with_any_cpu(stored, tmp_path, monkeypatch, has_bfloat16):
    monkeypatch.delattr(answers.Answer, "write")
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"avx512_bf16": has_bfloat16})
    head, step = stored / "unfinished-head", fitting.Fitter._step
    with mock.patch.object(fitting.Fitter, "_step", autospec=True, side_effect=step) as steps:
        model = pinning.train_head(tmp_path, head)
    assert steps.call_count == 150 - 3  # the checkpoint has three
    assert acceptance(model, head) > 0.5


def test_a_trainer_resumes_on_the_rollouts_that_it_had_not_used_up(tmp_path):
    pinning.within_a_cycle(tmp_path).train()
    path = shutil.copy(STORED / "samebits_rollouts.pt", checkpoint := tmp_path / "checkpoint-1")
    (resumed := pinning.within_a_cycle(tmp_path)).train(str(checkpoint))
    [stored], [used] = torch.load(path)["batches"], resumed._buffered_inputs
    assert torch.equal(used["completion_ids"], stored["completion_ids"])
    assert resumed.state.global_step == 2 and not resumed.vllm_generation.latest


def test_a_prepared_file_is_listed_and_removed(stored, tmp_path):
    folders = ("--prepared-dir", stored / "prepared", "--download-dir", tmp_path)
    [listed] = json.loads(in_process("list", "--json", *folders)[1])
    assert listed["name"].endswith("/small")
    in_process("rm", listed["name"], *folders)
    assert not list((stored / "prepared").iterdir())


def test_pickles_open_and_their_request_gets_the_same_output():
    old = pickle.loads((STORED / "objects.pickle").read_bytes())
    assert old["config"] == EngineConfig(**pinning.CONFIG)
    with fixed_library_versions(), LLM(MODEL) as llm:
        assert llm.chat(pinning.QUESTION, old["params"], use_tqdm=False) == [old["output"]]


def test_a_program_prints_what_it_did(capsys, monkeypatch):
    monkeypatch.setattr("sys.argv", ["program.py", str(MODEL)])
    runpy.run_path(STORED / "program.py")
    assert capsys.readouterr().out == (STORED / "program.txt").read_text()
