"""Every single edit of a result fails its audit, in every API."""

import copy

import pytest
from support.batches import audit_file, line, run_file, write_lines
from support.serving import HI

TOOL = {"type": "function", "function": {"name": "f"}}
CALL = {"messages": HI, "tools": [TOOL], "tool_choice": TOOL, "max_tokens": 80}
REQUESTS = [
    line("completion", prompt=["a", "b"], max_tokens=1, logprobs=0),
    line("scores", prompt="ab", max_tokens=0, prompt_logprobs=0, model="m"),
    line("chat", "chat/completions", messages=HI, max_tokens=1, logprobs=True, model="m"),
    line("call", "chat/completions", **CALL),
    line("response", "responses", input="hi", max_output_tokens=3, noise_key=7),
    line("message", "messages", messages=HI, max_tokens=3, seed=1),
    line("embedding", "embeddings", input="a", dimensions=2),
    line("ranking", "rerank", query="a", documents=["b", "c"]),
]
ERROR = {"code": "invalid_request", "message": "line 1: no", "line": 1}
VARYING = {"id", "created", "created_at"}


def edits(value, is_top=False):
    """Each way to change, add or remove one thing in a JSON value."""
    if isinstance(value, dict):
        yield value | {"data" if "choices" in value else "other": value.get("choices", 1)}
        for key, inner in value.items():
            yield {name: x for name, x in value.items() if name != key}
            if not (is_top and key in VARYING):
                yield from (value | {key: edited} for edited in edits(inner))
    elif isinstance(value, list):
        yield [] if value else [1]
        yield from ([edited, *value[1:]] for first in value[:1] for edited in edits(first))
    elif isinstance(value, str):
        yield value[:-1] + ("0" if value[-1:] != "0" else "1")
    else:  # far enough that it is no count of cached tokens
        yield not value if isinstance(value, bool) else (value or 0) + 1000


def forgeries(result):
    response = result["response"]
    for body in edits(response["body"], is_top=True):
        yield result | {"response": response | {"body": body}}
    yield result | {"error": ERROR}
    yield result | {"response": response | {"status_code": 500}}
    yield result | {"response": None, "error": ERROR}
    for status in (400, 404):
        refusal = {"status_code": status, "body": {"error": {"message": "no"}}}
        yield result | {"response": refusal, "error": ERROR}


@pytest.mark.full
def test_each_forgery_is_refuted_and_the_honest_results_are_not(tiny, tmp_path):
    write_lines(tmp_path / "in", REQUESTS)
    honest = run_file(tiny, tmp_path, ["m"])
    requests, results = list(REQUESTS), list(honest)
    for request, result in zip(REQUESTS, honest, strict=True):
        for nth, forged in enumerate(forgeries(copy.deepcopy(result))):
            requests.append(request | {"custom_id": f"{request['custom_id']} {nth}"})
            results.append(forged | {"custom_id": requests[-1]["custom_id"]})
    write_lines(tmp_path / "in", requests)
    write_lines(tmp_path / "out", results)

    counts, findings = audit_file(tiny, tmp_path)
    refuted = {finding.split('"')[1] for finding in findings}
    assert [x for x in results[len(honest) :] if x["custom_id"] not in refuted] == []
    assert counts["true"] == len(honest) and counts["false"] > 300
