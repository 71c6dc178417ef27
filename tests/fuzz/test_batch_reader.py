"""Any file gives entries or an error that names it, and damage stays on its own line."""

import json

from support.fuzzing import chances, damage_bytes, damage_value

from samebits.batch.lines import Result, read_entries

REQUESTS = [
    {"custom_id": "a", "method": "POST", "url": "/v1/completions", "body": {"prompt": "é"}},
    {"custom_id": 7, "url": "/chat/completions", "body": {"messages": [], "stream": False}},
]
LAYOUTS = [
    lambda requests: "\n".join(map(json.dumps, requests)),
    lambda requests: "\r\n".join(json.dumps(x, indent=1) for x in requests),
    lambda requests: json.dumps(requests),
    lambda requests: json.dumps(requests, indent=2),
]


def test_damaged_files(tmp_path):
    path, outcomes = tmp_path / "in.jsonl", set()
    for chance in chances(1000):
        requests = [damage_value(chance, REQUESTS), *REQUESTS]
        data = chance.choice(LAYOUTS)(requests).encode(chance.choice(["utf-8", "utf-16"]))
        path.write_bytes(damage_bytes(chance, data))
        try:
            entries = list(read_entries(path))
        except ValueError as error:
            assert str(path) in str(error)
            outcomes.add("refused")
            continue
        for entry in entries:
            outcomes.add("problem" if entry.problem else "request")
            line = Result(entry, None if entry.problem else 200).line()
            assert line.startswith(entry.result_head()) and json.loads(line)["id"] == entry.id

        good, bad = (json.dumps(x).encode() for x in (REQUESTS[0], requests[0]))
        path.write_bytes(b"\n".join([good, damage_bytes(chance, bad), good]))
        first, *_, last = read_entries(path)
        assert first.body == last.body == REQUESTS[0]["body"]
    assert outcomes == {"refused", "problem", "request"}
