"""`samebits verify` passes an exact engine, and catches one that is not."""

import json
import re
import shutil
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import pytest
from support.checkpoints import REAL, write_model
from support.commands import samebits
from support.serving import Server

from samebits.checkpoints.files import Files
from samebits.cli import verify
from samebits.engine import Engine
from samebits.execution.runner import Runner
from samebits.storage.snapshots import SnapshotStore
from samebits.tools.verify.findings import Answer, compare
from samebits.tools.verify.local import verify_model


def test_every_schedule_acts_and_matches(tiny):
    result = samebits("verify", tiny)
    assert result.returncode == 0 and result.stdout.count("11 of 11") == 9, result.stdout
    assert not re.search(r"\b0 (?!drafts kept)", result.stdout)


@pytest.mark.full
@pytest.mark.parametrize("family", ["ouro", "qwen3_5_vl"])
def test_loops_states_and_images_are_checked_with_everything_else(folders, family):
    *others, together = verify_model(str(folders[family]), {}, None)
    assert not [x.problem for x in (*others, together) if x.problem]
    assert ("images preempted" in together.evidence) == (family == "qwen3_5_vl")


def test_a_cache_that_outlives_an_update_is_caught(tiny, monkeypatch):
    monkeypatch.setattr(Engine, "restart_requests", lambda _: None)
    findings = verify_model(str(tiny), {"max_model_len": 64}, None)
    assert next(x.check for x in findings if x.differences) == "updated"


@pytest.mark.full
def test_the_pool_is_outgrown_with_a_real_tokenizer_too(tmp_path):
    """Its prompts are a fifth as long as a byte tokenizer's."""
    write_model(tmp_path, vocab_size=49152)
    shutil.copy(Files(REAL).folder / "tokenizer.json", tmp_path)
    acted = next(x.acted for x in verify_model(str(tmp_path), {}, None) if x.check == "preempted")
    assert re.fullmatch(r"[1-9]\d* preemptions", acted)


def test_one_wrong_bit_in_batches_is_caught(tiny, monkeypatch):
    exact = Runner.logits

    def inexact(self, hidden, *_):
        return exact(self, np.nextafter(hidden, np.float32(9)) if len(hidden) > 1 else hidden)

    monkeypatch.setattr(Runner, "logits", inexact)
    findings = verify_model(str(tiny), {}, None)
    chunked, batched = next(findings), next(findings)
    assert not [x for x in chunked.differences if x.split(":")[0][-1] in "01"]  # those unscored
    assert "had the logprobs" in next(x for x in batched.differences if x.startswith("short"))


@pytest.mark.full
def test_a_samebits_server_passes(tmp_path):
    with Server(write_model(tmp_path, max_position_embeddings=2048)) as server:
        result = samebits("verify", "--url", server.url)
    assert result.returncode == 0 and "16 of 16" in result.stdout, result.stdout + result.stderr
    assert result.stdout.count("4 of 4") == 4 and " 0 cached" not in result.stdout


def test_a_server_whose_cache_changes_a_token_fails():
    seen = set()

    class Drifting(BaseHTTPRequestHandler):
        def do_POST(self):
            prompt = json.loads(self.rfile.read(int(self.headers["Content-Length"])))["prompt"]
            words = ["a", "c" if prompt in seen else "b"]
            seen.add(prompt)
            logprobs = {"content": [{"token": x, "logprob": -1} for x in words]}
            self.send_response(200)
            self.end_headers()
            choice = {"text": "".join(words), "logprobs": logprobs}
            self.wfile.write(json.dumps({"choices": [choice]}).encode())

    with ThreadingHTTPServer(("127.0.0.1", 0), Drifting) as server:
        server.socket.listen(64)
        threading.Thread(target=server.serve_forever).start()
        result = samebits("verify", "m", "--url", f"http://127.0.0.1:{server.server_port}")
        server.shutdown()
    assert result.returncode == 1 and "0 of 16" in result.stdout
    assert re.search(r"0 of 16 +32 ", result.stdout)  # two tokens in each
    assert "token 1 was 'b', then 'c'" in result.stdout


@pytest.mark.full
def test_a_check_in_which_nothing_acted_fails(tiny, monkeypatch, capsys):
    monkeypatch.setattr(SnapshotStore, "save", lambda *_: None)  # it still preempts
    with pytest.raises(SystemExit, match="1"):
        verify(str(tiny))
    printed = capsys.readouterr().out
    assert "swapped shows nothing: there were no swaps" in printed
    assert "No answer changed" not in printed


def test_a_check_that_compared_no_tokens_fails():
    empty = {"a": Answer([], "", "stop")}
    assert "no tokens were compared" in compare("cold", empty, empty, {}).problem


def test_a_scheduling_flag_is_refused_and_not_ignored(tiny):
    assert "takes no --block-size" in samebits("verify", tiny, "--block-size", 4).stderr
