"""`samebits audit`, on results that `run-batch` wrote and on forged ones."""

import json
from dataclasses import replace

import pytest
from support.batches import write_lines as write
from support.commands import samebits
from support.driving import greedy, run
from support.schedules.driver import lone_engine
from support.serving import HI

from samebits.batch import audit
from samebits.config import EngineConfig
from samebits.worker.service import Service

COUNT = 60


@pytest.fixture(scope="module")
def batch(tiny, tmp_path_factory):
    """No request has a seed. Each writes letters, so that its text tells its tokens."""
    letters = run(lone_engine(tiny), "abcdefghijklmnopqrstuvwxyz", greedy(1)).prompt_token_ids
    usual = {"allowed_token_ids": list(letters), "temperature": 5, "max_tokens": COUNT}
    bodies = {
        "text": ("completions", {"prompt": ["A", "B"], "n": 2, "echo": True}),
        "ids": ("completions", {"prompt": "A", "return_token_ids": True}),
        "scored": ("completions", {"prompt": "A", "logprobs": 1}),
        "chat": ("chat/completions", {"messages": HI}),
        "responses": ("responses", {"input": "Hi"}),
        "messages": ("messages", {"messages": HI}),
        "error": ("completions", {"prompt": "A", "top_p": 7}),
    }
    lines = [
        {"custom_id": name, "method": "POST", "url": f"/v1/{url}", "body": usual | body}
        for name, (url, body) in bodies.items()
    ]
    folder = tmp_path_factory.mktemp("batch")
    write(folder / "in", lines)
    assert not samebits("run-batch", tiny, "-i", folder / "in", "-o", folder / "out").returncode
    return folder


def results_of(batch):
    return {x["custom_id"]: x for x in map(json.loads, (batch / "out").read_text().splitlines())}


def test_honest_results_are_confirmed_in_one_pass(batch, tiny, tmp_path, monkeypatch):
    shuffled = write(tmp_path / "out", reversed(results_of(batch).values()), "\r\n")
    config, findings, metrics = replace(EngineConfig(), block_size=4), [], []
    close = Service.__exit__
    monkeypatch.setattr(
        Service,
        "__exit__",
        lambda own, *_: (metrics.extend(own.engine.metrics.registry.collect()), close(own)),
    )
    counts = audit.audit(str(tiny), config, batch / "in", shuffled, findings.append)
    assert not findings and counts == {"true": 6, "errors": 1, "tokens": 9 * COUNT}
    drafted, accepted = (
        sample.value
        for family in metrics
        for sample in family.samples
        if sample.name.endswith(("draft_tokens_total", "accepted_tokens_total"))
    )
    assert drafted == accepted > 9 * (COUNT - 8)


@pytest.mark.full
def test_each_forgery_is_named(batch, tiny, tmp_path):
    def spoiled(text, at):
        return text[:at] + "!" + text[at + 1 :]

    results = results_of(batch)
    body = {name: x["response"]["body"] for name, x in results.items()}
    body["text"]["choices"][3]["text"] = spoiled(body["text"]["choices"][3]["text"], 1 + 17)
    body["ids"]["choices"][0]["token_ids"][50] = 10**9
    body["scored"]["choices"][0]["logprobs"]["token_logprobs"][7] *= 1 + 2**-23
    body["chat"]["choices"][0]["message"]["content"] = body["chat"]["choices"][0]["message"][
        "content"
    ][:9]
    body["responses"]["seed"] += 1
    results["other"] = results.pop("messages") | {"custom_id": "other"}
    result = samebits(
        "audit", tiny, "-i", batch / "in", "-o", write(tmp_path / "out", results.values())
    )
    assert result.returncode == 1 and "Confirmed: 0 results" in result.stdout
    for finding in (
        'line 1, custom_id "text": choice 3, token 17: after',
        "\"ids\": choice 0, token 50: the result has '' (id 1000000000), and the model gives",
        '"scored": it differs from the model\'s in choices.0.logprobs.token_logprobs.7',
        '"chat": choice 0, token 9: after',
        '"responses": choice 0, token ',
        '"messages": it has no result',
        '"other": it has a result, but no request',
    ):
        assert finding in result.stdout


@pytest.mark.full
def test_only_the_stated_model_passes(batch, folders, tiny):
    files = ("-i", batch / "in", "-o", batch / "out")
    assert samebits("audit", tiny, *files).returncode == 0
    result = samebits("audit", folders["stranger"], *files)
    assert result.returncode == 1 and result.stdout.count("another fingerprint") == 6


@pytest.mark.full
def test_nothing_to_check_is_a_failure(batch, tiny, tmp_path):
    (tmp_path / "in").write_text((batch / "in").read_text().splitlines()[-1])
    errors = write(tmp_path / "out", [results_of(batch)["error"]])
    result = samebits("audit", tiny, "-i", tmp_path / "in", "-o", errors)
    assert result.returncode == 1 and "Confirmed: 0 results" in result.stdout
    for wrong, cause in (
        (batch / "in", "line 1 of .* is not a"),
        (write(errors, []), "no results"),
    ):
        with pytest.raises(ValueError, match=cause):
            audit.audit(str(tiny), EngineConfig(), batch / "in", wrong, print)
